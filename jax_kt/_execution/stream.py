"""The public stream: containers in, containers out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from .._backend.arrays import (
    AnyArray,
    ceil_div,
    get_array_namespace,
    get_value_dtype,
    move_to_host,
    pad_rows,
    round_up_to_bucket,
)
from .._backend.dispatch import run_nondifferentiable
from .._backend.metadata import set_kernel_schema
from .._coreset import Coreset, make_equal_weights
from .._debias.scores import build_score_matrix
from .._input.centring import Centring
from .._input.containers import flatten_arrays
from .._input.pipeline import Reference, open_sample, read_sample, use_data_device
from .._input.sample import PreparedSample
from .._input.schema import Schema, Shape
from .._input.table import Table
from .._input.weights import BATCH_WEIGHTS
from .._kernels.base import Kernel, KernelLike
from .._methods.auto.method import Auto
from .._resource_limits import check_memory
from .._summary.pool import Summary
from .._validation import (
    DeferredChecks,
    check_integer,
    check_key,
    is_traced,
    raise_at_run_time,
    require,
)
from .selection import move_indices_to_sample, select_from_summary
from .stream_rows import StoredLeaf, convert_counters_to_integers, restore_leaf, store_leaf
from .stream_scores import debias_buffer
from .stream_state import (
    MIN_EXPONENT,
    WITH_SCORES,
    WITHOUT_SCORES,
    LevelBuffer,
    Pieces,
    StreamState,
    absorb_pieces,
    count_rows_until_merge,
    join_levels,
    make_empty_state,
    set_scored,
)

FORMAT = 2
# Outside `jit`, this many pieces of a long batch share one call, and so one copy of the state.
_PIECES_PER_CALL = 8
# In more dimensions than this, the buffers shorten so that they take no more memory.
_HIGH_DIMENSION = 1024


class Stream(eqx.Module):
    """Thins draws that arrive in batches, in memory that does not grow with their number.

    A stream is an immutable pytree: it can be the carry of `lax.scan`, and be kept with `save`.

    Args:
        pilot: Typical draws, which are not part of the stream. They fix the structure and dtypes
            of a draw, and a point near the draws that is subtracted to preserve precision.
        size: How many draws `finish` returns.
        kernel: A `Kernel`, or a function of two points. The default is scaled to the draws seen.
        weights: The name of the variable that holds each batch's weights, if one does.
        variables: As for `thin`.
        sample_ndim: As for `thin`. With 2, a batch may have two axes of draws or one.
    """

    format: Int[Array, ""]
    kernel: Kernel | None
    origins: list[StoredLeaf] | None
    state: StreamState
    size: int = eqx.field(static=True)
    sample_ndim: int = eqx.field(static=True)
    names: Schema = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    shapes: tuple[Shape, ...] = eqx.field(static=True)
    dtypes: tuple[np.dtype, ...] = eqx.field(static=True)
    """Those of all the leaves, and then those of the ones used for selection."""

    def __init__(
        self,
        pilot: PyTree,
        size: int,
        kernel: KernelLike | None = None,
        *,
        weights: str | None = None,
        variables: Sequence[str] | None = None,
        sample_ndim: int | None = None,
    ):
        self.size = check_integer(size, "size", 1)
        leaves, self.structure = flatten_arrays(pilot, "A stream's pilot")
        source = open_sample(
            pilot,
            "pilot",
            weights=weights,
            variables=variables,
            sample_ndim=sample_ndim,
            kernel=kernel,
        )
        with use_data_device(source.table):
            dimension = source.table.dimension
            byte_count = 512 * _get_buffer_length(self.size, dimension) * (dimension + 2)
            advice = "Lower size, or list fewer variables=."
            check_memory(byte_count, f"A Stream of size {size:,}", advice)
        sample = read_sample(source)
        table = sample.table
        self.sample_ndim = len(table.sample_shape) or 1
        self.names = table.names
        self.shapes = tuple(leaf.shape[self.sample_ndim :] for leaf in leaves)
        self.dtypes = tuple(leaf.dtype for leaf in leaves + table.leaves)
        self.kernel = sample.user_kernel
        origins = sample.centring.origins
        self.format = raise_at_run_time(jnp.asarray(FORMAT, jnp.int32), sample.deferred_checks)
        origins = origins and list(map(store_leaf, origins, self.dtypes[len(leaves) :]))
        self.origins = jax.tree.map(jnp.asarray, origins)

        point = sample.centring.compute_points(sample.pilot.slice_rows(0, 1))
        draws = [leaf.reshape(table.draws, -1)[:1] for leaf in leaves]
        row = self._build_rows(point, np.zeros(1), draws, scores=None)
        length = _get_buffer_length(self.size, table.dimension)
        self.state = make_empty_state(row, length, has_short_buffers=length < 4 * self.size)

    def update(
        self, key: PRNGKeyArray, batch: PyTree, *, weights: Any = None, scores: PyTree | None = None
    ) -> "Stream":
        """A new stream that has also seen `batch`, which has one row for each draw.

        `weights` are non-negative, on one scale for all batches, and 1 by default. `scores` are
        as for `thin`, and must come with every batch or with none.
        """
        return absorb_batch(self, key, batch, weights=weights, scores=scores)

    def finish(self, key: PRNGKeyArray) -> tuple[PyTree, Coreset]:
        """The chosen draws and their coreset, whose indices count from the first update.

        The stream can go on being updated afterwards.
        """
        check_key(key)
        state = self.state
        seen = move_to_host(state.seen)
        scored = move_to_host(state.scored) == WITH_SCORES
        deferred_checks = self._check_format() + _check_scored(move_to_host(state.scored))
        deferred_checks += require(
            (seen[0] > 0) | (seen[1] >= self.size),
            f"The stream has seen fewer than size={self.size} draws. Call update again.",
        )
        newest_weights, level_weights = move_to_host((state.newest.weights, state.levels.weights))
        has_weight = newest_weights.any() | level_weights.any()
        deferred_checks += require(has_weight, "weights must not all be zero in a stream.")

        centring = self._get_centring()
        kernel = centring.translate_kernel(self.kernel)
        buffer = join_levels(state)
        buffer, sample, score_checks = debias_buffer(buffer, state, self.size, self.names)
        deferred_checks += score_checks
        kernel = kernel or sample.kernel
        selected = _select_rows(key, buffer, kernel, self.size)

        indices = convert_counters_to_integers(selected.positions)
        draw_count = None
        if is_traced(indices):
            if indices.dtype != np.int64:
                deferred_checks += require(
                    (seen[0] == 0) & (seen[1] <= np.uint32(2**31)),
                    "Past 2^31 draws, call finish outside jit or set jax_enable_x64.",
                )
            indices, selected = raise_at_run_time((indices, selected), deferred_checks)
        else:
            indices = move_indices_to_sample(indices, [])
            draw_count = int(convert_counters_to_integers(seen))
        kernel = self.kernel or set_kernel_schema(centring.untranslate_kernel(kernel), self.names)
        scores = None if is_traced(scored) or not scored else selected.scores
        coreset = Coreset(
            indices,
            make_equal_weights(indices),
            kernel,
            draw_count,
            scores=scores,
            weights_dropped=state.weighted,
            scores_dropped=jnp.asarray(scored),
            names=self.names,
        )
        stored = zip(selected.draws, self.dtypes, self.shapes, strict=False)
        leaves = [
            restore_leaf(leaf, dtype).reshape(self.size, *shape) for leaf, dtype, shape in stored
        ]
        # Taking every row replaces any weights among the leaves by the coreset's own.
        all_rows = replace(coreset, indices=np.arange(self.size), draws=self.size)
        return all_rows.take(jax.tree.unflatten(self.structure, leaves)), coreset

    def _build_rows(
        self, points: Any, weights: Any, draws: list[Any], scores: Table | None
    ) -> LevelBuffer:
        dtype = get_value_dtype(points)
        score_rows = (
            np.zeros(points.shape, dtype)
            if scores is None
            else build_score_matrix(scores).astype(dtype)
        )
        weights = weights.astype(dtype)
        positions = np.zeros((len(points), 2), np.uint32)
        return LevelBuffer(
            points,
            weights,
            weights,
            positions,
            list(map(store_leaf, draws, self.dtypes)),
            score_rows,
        )

    def _get_centring(self) -> Centring:
        dtype = self.state.newest.points.dtype
        if self.origins is None:
            return Centring(None, dtype)
        origins = map(restore_leaf, self.origins, self.dtypes[len(self.shapes) :])
        return Centring([o if is_traced(o) else np.asarray(o) for o in origins], dtype)

    def _check_format(self) -> DeferredChecks:
        is_current = (
            self.format == FORMAT if is_traced(self.format) else np.asarray(self.format) == FORMAT
        )
        return require(
            is_current, f"The stream was not saved in format {FORMAT}. Open it with load."
        )

    def _check_like_pilot(self, leaves: list[AnyArray], structure: Any) -> None:
        options = [tuple(leaf.shape[ndim:] for leaf in leaves) for ndim in (1, self.sample_ndim)]
        if (
            _get_leaf_keys(structure) != _get_leaf_keys(self.structure)
            or self.shapes not in options
        ):
            raise ValueError(
                f"Each draw must have the pilot's structure {self.structure} and shapes "
                f"{self.shapes}, but the batch has {structure} and shapes {options[0]}. A batch of "
                "one draw still needs its leading axis, and one of chains needs sample_ndim=2."
            )
        for leaf, dtype in zip(leaves, self.dtypes, strict=False):
            if not jnp.issubdtype(dtype, jnp.floating) and not np.can_cast(leaf.dtype, dtype):
                raise TypeError(f"batch has dtype {leaf.dtype} where the pilot has {dtype}.")


def absorb_batch(
    stream: Stream,
    key: PRNGKeyArray,
    batch: PyTree,
    *,
    weights: Any = None,
    scores: PyTree | None = None,
    row_count: Int[Array, ""] | None = None,
    may_merge: bool = True,
) -> Stream:
    """`Stream.update`, with only the first `row_count` rows of `batch` if that is given.

    `may_merge` is as for `absorb_pieces`. If the stream is not traced, its counters decide it.
    """
    check_key(key)
    leaves, structure = flatten_arrays(batch, "A stream's batch")
    stream._check_like_pilot(leaves, structure)
    if isinstance(weights, str) and weights != stream.names.weights:
        raise ValueError(
            f"weights={weights!r} differs from the stream's {stream.names.weights!r}. "
            f'Name the weights when the stream is made: Stream(..., weights="{weights}").'
        )
    deferred_checks = stream._check_format()
    if not any(leaf.size for leaf in leaves):
        return stream
    source = open_sample(
        batch,
        "batch",
        weights=weights,
        scores=scores,
        sample_ndim=stream.sample_ndim,
        reference=Reference(stream.names),
    )
    sample = read_sample(source, BATCH_WEIGHTS)
    deferred_checks += sample.deferred_checks
    state = stream.state
    counters = state.scored, state.filled, state.occupied
    scored, filled, occupied = counters if is_traced(counters) else jax.device_get(counters)
    scored = move_to_host(scored)
    scored = scored | (WITHOUT_SCORES if scores is None else WITH_SCORES)
    if not is_traced(scored):
        _check_scored(scored)

    weights, exponent = _split_weight_unit(sample)
    centring = stream._get_centring()
    centring.check_offset(sample.table)
    kernel = centring.translate_kernel(stream.kernel)
    draws = [leaf.reshape(sample.table.draws, -1) for leaf in leaves]
    rows = stream._build_rows(centring.compute_points(sample.table), weights, draws, sample.scores)

    state = set_scored(state, scored)
    buffer_length = len(state.newest.weights)
    if isinstance(occupied, np.ndarray):
        may_merge = len(rows.weights) >= count_rows_until_merge(
            buffer_length, filled=int(filled), is_first_level_occupied=bool(occupied[0])
        )
    is_staged = is_traced((stream, key, rows))
    for pieces in _split_batch(rows, buffer_length, row_count, is_staged):
        state = run_nondifferentiable(
            absorb_pieces,
            key=key,
            state=state,
            pieces=raise_at_run_time(pieces, deferred_checks),
            exponent=exponent,
            kernel=kernel,
            may_merge=may_merge,
        )
    state = set_scored(state, scored) if is_staged else state
    return eqx.tree_at(lambda each: each.state, stream, state)


def _get_leaf_keys(structure: Any) -> list[str]:
    """These survive `save`, where the classes of the containers may not."""
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    return [keystr(path, simple=True, separator=".") for path, _ in paths]


def _get_buffer_length(size: int, dimension: int) -> int:
    length = max(
        max(16 * size, 4096) * _HIGH_DIMENSION // max(dimension, _HIGH_DIMENSION), 2 * size
    )
    if length > 64:
        return round_up_to_bucket(length)
    # Halving works in blocks of an even length, up to 16, which must fill a buffer exactly.
    return length + -length % (16 if length > 16 else 2)


def _check_scored(scored: Int[Array, ""]) -> DeferredChecks:
    is_mixed = scored == WITH_SCORES | WITHOUT_SCORES
    return require(~is_mixed, "scores= must come with every batch of a stream, or with none.")


def _split_weight_unit(sample: PreparedSample) -> tuple[Any, Any]:
    """A batch's weights in units of 2^exponent, and that integer exponent."""
    weights = sample.get_weights()
    xp = get_array_namespace(weights, sample.log2_unit)
    exponent = xp.floor(sample.log2_unit)
    weights = weights * xp.exp2(sample.log2_unit - exponent)
    return weights, xp.where(weights.any(), exponent, MIN_EXPONENT).astype(np.int32)


def _split_batch(
    rows: LevelBuffer, buffer_length: int, used_count: Int[Array, ""] | None, is_staged: bool
) -> Iterator[Pieces]:
    """The pieces for each call. Outside `jit`, they have shapes that all batches share."""
    row_count = len(rows.weights)
    piece_length = min(buffer_length, row_count) if is_staged else buffer_length
    piece_count = ceil_div(row_count, piece_length)
    if not is_staged and piece_count > 1:
        piece_count = _PIECES_PER_CALL

    def reshape_leaf(leaf: Any) -> Any:
        padded = pad_rows(leaf, piece_count * piece_length)
        return padded.reshape(piece_count, piece_length, *leaf.shape[1:])

    for start in range(0, row_count, piece_count * piece_length):
        group = rows.select_rows(slice(start, start + piece_count * piece_length))
        remaining_count = (row_count if used_count is None else used_count) - start
        row_counts = (remaining_count - piece_length * np.arange(piece_count)).clip(0, piece_length)
        yield Pieces(jax.tree.map(reshape_leaf, group), row_counts.astype(np.int32))


def _select_rows(key: PRNGKeyArray, buffer: LevelBuffer, kernel: Kernel, size: int) -> LevelBuffer:
    """The rows of a coreset, in order of arrival."""
    buffer = move_to_host(buffer)
    # The true count is not static, so spend the effort that suits the usual n = size^2.
    summary = Summary(buffer.build_measure(kernel), draw_count=max(size**2, 4**8))
    indices = select_from_summary(key, summary, Auto(), size).indices
    buffer, indices = move_to_host((buffer, indices))
    order = get_array_namespace(indices).lexsort(buffer.positions[indices].T[::-1])
    return jax.tree.map(jnp.asarray, buffer.select_rows(indices[order]))
