"""Summarise a sample on the host one chunk at a time, so that it need not fit in memory."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray, Shaped

from .._backend.arrays import ceil_div
from .._backend.dispatch import run_nondifferentiable
from .._backend.progress import display
from .._input.sample import PreparedSample
from .._input.table import Table
from .._methods.base import Method
from .._summary.measure import Measure
from .._summary.pool import Summary
from .._summary.summary import ROUGH_SUMMARY, SummaryConfig, summarise_measure
from .._validation import is_traced

# Numbers in one chunk, counting the few that are stored with each point.
CHUNK_SIZE = 2**24
_EXTRA_COLUMN_COUNT = 4
# A chunk holds at least a few summaries of this length, so joining them makes progress.
_MIN_SUMMARY_LENGTH = 2048
# Where memory allows, chunks get a rougher, faster pass that keeps this many times more points.
_ROUGH_OVERSAMPLING = 8


class _Piece(NamedTuple):
    sample_indices: Int[np.ndarray, " n"]
    points: Shaped[np.ndarray, "n d"]
    weights: Float[np.ndarray, " n"]
    corrected_weights: Float[np.ndarray, " n"]


def should_read_in_chunks(table: Table, method: Method, arguments: Any) -> bool:
    """`arguments` are any others of the call, none of which may be traced."""
    is_large = table.draws > 2 * _count_chunk_rows(table)
    supports_chunks = method.summary_config is not None
    return is_large and supports_chunks and table.on_host and not is_traced(arguments)


def summarise_chunks(
    key: PRNGKeyArray, sample: PreparedSample, config: SummaryConfig, size: int, progress: bool
) -> Summary:
    table = sample.table
    chunk_row_count = _count_chunk_rows(table)
    kernel = sample.centring.translate_kernel(sample.kernel)
    weights = jax.device_get(sample.get_selectable_weights())
    target_weights = weights if sample.allowed is None else np.asarray(sample.get_weights())
    piece_indices = itertools.count(1)
    total_length = config.get_max_length(size)
    if config.allows_rough_pass and _ROUGH_OVERSAMPLING * total_length <= 2 * chunk_row_count:
        config = ROUGH_SUMMARY
        total_length *= _ROUGH_OVERSAMPLING

    def build_measure(piece: _Piece) -> Measure:
        return Measure(
            piece.points,
            piece.weights,
            kernel,
            has_even_weights=weights is None,
            corrected_weights=piece.corrected_weights,
        )

    def summarise_piece(piece: _Piece, max_length: int) -> _Piece:
        subset = run_nondifferentiable(
            summarise_measure,
            key=key,
            measure=build_measure(piece).pad_to_bucket(),
            max_length=max_length,
            config=config,
            piece_index=np.asarray(next(piece_indices)),
        )
        subset = jax.device_get(subset)
        # Padding is a copy of the last point, and matters only if it carries a correction.
        is_needed = (subset.weights != 0) | (subset.corrected_weights != 0)
        # A piece of weight zero keeps one point, so that no piece is empty.
        is_needed[0] |= not is_needed.any()
        subset = subset.select_entries(is_needed)
        return _Piece(
            sample_indices=piece.sample_indices.take(subset.indices, mode="clip"),
            points=piece.points.take(subset.indices, axis=0, mode="clip"),
            weights=subset.weights,
            corrected_weights=subset.corrected_weights,
        )

    def read_chunk(start: int, stop: int) -> _Piece:
        ones = np.ones(stop - start, np.float32)
        return _Piece(
            sample_indices=np.arange(start, stop),
            points=np.asarray(sample.centring.compute_points(table.slice_rows(start, stop))),
            weights=ones if weights is None else weights[start:stop],
            corrected_weights=ones if target_weights is None else target_weights[start:stop],
        )

    def load_rows(start: int, stop: int, piece_count: int) -> _Piece:
        """These rows if they fit in a chunk, else the joined summaries of equal parts."""
        if stop - start <= chunk_row_count:
            if progress:
                display.update_bar("reading chunks", piece_count)
            return read_chunk(start, stop)
        part_count = min(
            ceil_div(stop - start, chunk_row_count), chunk_row_count // _MIN_SUMMARY_LENGTH
        )
        piece_count *= part_count
        bounds = [start + (stop - start) * part // part_count for part in range(part_count + 1)]
        max_length = max(ceil_div(total_length, piece_count), _MIN_SUMMARY_LENGTH)
        pieces = [
            summarise_piece(load_rows(low, high, piece_count), max_length)
            for low, high in itertools.pairwise(bounds)
        ]
        return jax.tree.map(lambda *fields: np.concatenate(fields), *pieces)

    joined = load_rows(0, table.draws, piece_count=1)
    return Summary(build_measure(joined), table.draws, joined.sample_indices)


def _count_chunk_rows(table: Table) -> int:
    return max(CHUNK_SIZE // (table.dimension + _EXTRA_COLUMN_COUNT), 2 * _MIN_SUMMARY_LENGTH)
