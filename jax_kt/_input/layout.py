"""Distinguish the axes of chains and draws from the axes of coordinates."""

import collections
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, PyTree

from .._validation import is_traced
from .schema import Column, Schema, Shape

# A lone matrix is more often a few long vectors, such as embeddings, than it is many chains.
_MAX_CHAINS = 32
_MIN_CHAIN_LENGTH = 50
_MIN_DRAWS_PER_CHAIN_COUNT = 4


class DrawLayout(NamedTuple):
    """What is known of a container's draw axes before it is read. Any part may be unknown."""

    draw_count: int | None = None
    sample_shape: Shape = ()
    """The (chains, draws) of the sample, if it had those two axes."""
    schema: Schema | None = None
    """The sample's variables, which hold the names of its axes."""
    sample_ndim: int | None = None
    """The user's argument of that name."""

    def count_draw_axes(self, shape: Shape) -> int:
        """Data aligned with a (chain, draw) sample may have both of those axes, or one flat one."""
        ndim = len(self.sample_shape)
        return ndim if ndim and shape[:ndim] == self.sample_shape else 1

    def is_compatible(self, draw_shape: Shape) -> bool:
        is_regrouped = len(draw_shape) > 1 and self.sample_shape not in ((), draw_shape)
        return self.draw_count in (None, math.prod(draw_shape)) and not is_regrouped

    def format_draw_count(self) -> str:
        return format_shape(self.sample_shape) or str(self.draw_count)


class RowSelection(NamedTuple):
    """Indices among the draws of a sample. With two axes of draws, they are row-major."""

    indices: Int[Any, "*batch size"]
    layout: DrawLayout

    def check_draw_shape(self, draw_shape: Shape) -> None:
        if not self.layout.is_compatible(draw_shape):
            raise ValueError(
                f"samples has the wrong length: the coreset was chosen from "
                f"{self.layout.format_draw_count()} draws, not {format_shape(draw_shape)}."
            )

    def get_host_indices(self, container: Any) -> Int[np.ndarray, " size"]:
        if is_traced(self.indices) or self.indices.ndim != 1:
            raise TypeError(
                f"samples is a {type(container).__name__}, which can take only one coreset's rows, "
                f"and only outside jit and vmap, but coreset.indices is "
                f"{'traced' if is_traced(self.indices) else f'of shape {self.indices.shape}'}."
            )
        return np.asarray(self.indices)


def format_shape(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def check_sample_ndim(sample_ndim: Any) -> None:
    if isinstance(sample_ndim, bool) or sample_ndim not in (None, 1, 2):
        raise ValueError(
            f"sample_ndim must be 1, or 2 for (chain, draw, ...) arrays, got {sample_ndim!r}."
        )


def infer_sample_ndim(shapes: list[Shape], hint: DrawLayout, dimension: int, label: str) -> int:
    """The number of leading axes of these unlabelled arrays that count draws.

    `dimension` is a kernel's number of bandwidths. If neither that, nor the shapes in
    `hint.schema`, nor `hint.sample_ndim` decides, arrays that may be chains are an error.
    """
    sample_ndim = hint.sample_ndim
    known_shapes = [variable.shape for variable in hint.schema.variables] if hint.schema else []
    fits_chains = [shape[2:] for shape in shapes] == known_shapes and min(map(len, shapes)) > 1
    if sample_ndim != 1 and fits_chains:
        # A tall matrix and a vector are more likely a sample and a single point.
        return 2 if sample_ndim or not _is_tall_matrix(shapes) else 1
    if [shape[1:] for shape in shapes] == known_shapes:
        return 1
    fits_kernel = dimension > 1 and dimension == sum(math.prod(shape[1:]) for shape in shapes)
    if sample_ndim is None and not fits_kernel and _is_chain_like(shapes):
        raise ValueError(
            f"{label} begins with axes of {format_shape(shapes[0][:2])}, which look like chains by "
            "draws, or draws by chains. If they are, pass sample_ndim=2. If the first axis alone "
            f"counts the draws, so that there are {shapes[0][0]}, pass sample_ndim=1."
        )
    return sample_ndim or 1


def infer_first_sample_ndim(
    shapes: list[Shape], second_shapes: list[Shape], sample_ndim: int | None
) -> int | None:
    """`sample_ndim` for the first of two samples, as far as the second determines it."""
    if sample_ndim == 1 or not (shapes and second_shapes):
        return sample_ndim
    extra_axis_count = max(map(len, shapes)) - max(map(len, second_shapes))
    if extra_axis_count == 1 and not _is_tall_matrix(shapes):
        return 2
    if extra_axis_count == -1 or not (sample_ndim or _is_chain_like(second_shapes)):
        return 1
    return sample_ndim


def infer_stream_layout(rows: RowSelection, shapes: list[Shape], schema: Schema) -> DrawLayout:
    """The layout of arrays that may be a stream's batches, as `lax.scan` stacks them."""
    layout = rows.layout
    max_index = 0 if is_traced(rows.indices) else rows.indices.max()
    prefixes = [shapes[0][:ndim] for ndim in (1, 2, 3)] if shapes else []
    candidates = [
        prefix
        for prefix in prefixes
        if all(shape[: len(prefix)] == prefix for shape in shapes)
        and layout.is_compatible(prefix)
        and math.prod(prefix) > max_index
    ]
    expected_shapes = collections.Counter(variable.shape for variable in schema.variables)
    if layout.draw_count is not None or not is_traced(rows.indices):
        candidates = [shape for shape in candidates if math.prod(shape) == math.prod(candidates[0])]
    elif expected_shapes.total() == expected_shapes[()] == 1:
        # Any array could be the stacked draws of one scalar.
        return layout
    matching = [
        prefix
        for prefix in candidates
        if expected_shapes <= collections.Counter(shape[len(prefix) :] for shape in shapes)
    ]
    draw_shape = next(iter(matching + candidates), ())
    return layout._replace(sample_shape=draw_shape) if len(draw_shape) > 1 else layout


def reject_list_of_draws(
    samples: PyTree, columns: list[Column], label: str, sample_ndim: int | None
) -> None:
    """The entries of a list of draws, or of chains, would be read as separate variables."""
    if not isinstance(samples, list) or len(columns) < 2:
        return
    entries = [
        [(variable.path[1:], np.shape(values)) for variable, values in entry]
        for _, entry in itertools.groupby(columns, lambda column: column.variable.path[:1])
    ]
    draw_count = next(iter(np.shape(columns[0].values)), 0)
    if len(entries) > max(draw_count, 8):
        raise ValueError(
            f"{label} is a list of {len(entries)} arrays of length {draw_count}, which would "
            f"be read as {draw_count} draws. If each entry is a draw, stack them first; "
            "if each is a variable, pass a tuple."
        )
    are_vectors = all(
        len(variable.path) == len(np.shape(values)) == 1 for variable, values in columns
    )
    share_layout = len(entries) > 1 and all(entry == entries[0] for entry in entries)
    if sample_ndim != 1 and share_layout and not are_vectors:
        raise ValueError(
            f"{label} is a list of {len(entries)} entries of one layout, which look like chains. "
            "If they are, join them, as by pd.concat(map(pd.DataFrame, chains)) or "
            "np.concatenate(chains). If each is a variable, pass a tuple."
        )


def _is_chain_like(shapes: list[Shape]) -> bool:
    if len({shape[:2] for shape in shapes}) != 1 or len(shapes[0]) < 2:
        return False
    if len(shapes) > 1 or len(shapes[0]) > 2:
        return True
    chain_count, chain_length = shapes[0]
    min_length = max(_MIN_CHAIN_LENGTH, _MIN_DRAWS_PER_CHAIN_COUNT * chain_count)
    return 0 < chain_count <= _MAX_CHAINS and chain_length >= min_length


def _is_tall_matrix(shapes: list[Shape]) -> bool:
    return len(shapes) == 1 and len(shapes[0]) == 2 and shapes[0][0] >= shapes[0][1]
