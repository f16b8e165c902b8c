"""Checks that relate the fields of a loaded object to each other."""

import math
from typing import Any, NamedTuple

import jax

from .._coreset import Coreset
from .._estimate.inputs import RunData
from .._execution.stream import Stream
from .._kernels.default.kernel import DefaultKernel


class _ExpectedLayout(NamedTuple):
    array: Any
    ndim: int
    """The number of axes after the batch axes."""
    last_length: int


def check_default_kernel(kernel: DefaultKernel) -> None:
    """Check that all the parts of the kernel have one batch shape and the same coordinates."""
    batch_shape = kernel.rank.shape
    dimension = kernel.origin.shape[-1]
    layouts = [
        _ExpectedLayout(kernel.gaussian.bandwidth, 1, dimension),
        _ExpectedLayout(kernel.standardisation.start, 1, dimension),
        _ExpectedLayout(kernel.standardisation.inner_map.knots, 2, dimension),
        _ExpectedLayout(kernel.whitening.matrix, 2, dimension),
        _ExpectedLayout(kernel.modes.normals, 2, dimension),
        _ExpectedLayout(kernel.coordinate_scores.knots, 2, kernel.ranked_coordinates.shape[-1]),
        _ExpectedLayout(kernel.radius_scores.knots, 2, 2),
        _ExpectedLayout(kernel.weights.linear[..., None], 1, 1),
    ]
    if kernel.whitening.remainder is not None:
        layouts.append(_ExpectedLayout(kernel.whitening.remainder.axes, 2, dimension))
    for array, ndim, length in layouts:
        if array.shape[:-ndim] != batch_shape or array.shape[-1:] != (length,):
            raise ValueError(
                f"the default kernel has an array of shape {array.shape}, expected {ndim} axes "
                f"after {batch_shape}, the last of length {length}"
            )


def check_coreset(coreset: Coreset) -> None:
    """Check the coreset's per-draw arrays against its number of draws."""
    if coreset.draws is None:
        return
    arrays = [coreset.input_weights, coreset.debiased_weights, *(coreset.focus or [])]
    draw_axis = coreset.indices.ndim - 1
    draw_counts = {array.shape[draw_axis] for array in arrays if array is not None}
    if coreset.sample_shape:
        draw_counts.add(math.prod(coreset.sample_shape))
    if draw_counts - {coreset.draws}:
        raise ValueError(f"the coreset has draws={coreset.draws}, but data for {draw_counts} draws")


def check_stream(stream: Stream) -> None:
    """Check the shapes of the stream's buffers against each other and against its variables."""
    state = stream.state
    batch_ndim = state.filled.ndim
    expected_shapes = [
        (*state.occupied.shape, *leaf.shape[batch_ndim:]) for leaf in jax.tree.leaves(state.newest)
    ]
    _require_equal("level shapes", _get_shapes(state.levels), expected_shapes)

    leaf_count = len(stream.shapes)
    _require_equal("leaf count", stream.structure.num_leaves, leaf_count)
    _require_equal("dtype count", len(stream.dtypes), leaf_count + len(stream.names.variables))
    row_shape = state.newest.weights.shape
    expected_shapes = [(*row_shape, math.prod(shape)) for shape in stream.shapes]
    _require_equal("draw shapes", [leaf.shape for leaf, _ in state.newest.draws], expected_shapes)
    for leaf, words in [*state.newest.draws, *(stream.origins or [])]:
        if words is not None:
            _require_equal("64-bit word shape", words.shape[:-1], leaf.shape)
    if stream.origins is not None:
        origin_shapes = [leaf.shape[batch_ndim:] for leaf, _ in stream.origins]
        origin_length = sum(column_count for _, column_count in origin_shapes)
        _require_equal("origin length", origin_length, state.newest.points.shape[-1])


def _get_shapes(tree: object) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


def _require_equal(description: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise ValueError(f"the stream has {description} {actual}, expected {expected}")


def check_run_data(data: RunData) -> None:
    """Check the runs of an `Estimates` against its sample and its output names."""
    draw_count, dimension = data.population.matrix.shape
    if not len(data.indices) or data.indices.min() < 0 or data.indices.max() >= draw_count:
        raise ValueError(f"the runs' indices are not among the {draw_count} draws")
    if dimension != data.population.dimension:
        raise ValueError(f"the sample's labels do not match its {dimension} columns")
    if len(data.layout.labels) != data.values.shape[1]:
        raise ValueError(f"the outputs' names do not match the {data.values.shape[1]} outputs")
