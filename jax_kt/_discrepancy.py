"""Kernel discrepancies: between two samples, and between a sample and a density."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree, Shaped

from ._backend.arrays import ceil_div, get_array_namespace
from ._backend.config import BackendConfig
from ._backend.dispatch import run_compiled
from ._backend.floats import compute_safe_sqrt
from ._backend.sharding import get_row_sharding, run_on_shards
from ._backend.xla_workarounds import make_indices
from ._debias.debias import debias_sample_unchecked
from ._debias.scores import build_stein_measure
from ._input.pairs import open_sample_pair
from ._input.pipeline import open_sample, read_sample, use_data_device
from ._input.sample import PreparedSample, build_shared_centring
from ._input.scores import open_flat_scores
from ._input.weights import SIGNED_WEIGHTS
from ._kernels.base import Kernel, KernelLike, convert_to_kernel, convert_to_tiled_kernel
from ._linalg.bilinear import WeightedPoints, compute_bilinear_form
from ._linalg.compensated import CompensatedFloat, add_compensated, multiply_compensated
from ._linalg.gram_operator import GramOperator
from ._resource_limits import check_evaluation_count, check_sample_memory
from ._summary.measure import Measure
from ._validation import raise_at_run_time

# A squared MMD of 1e-8 leaves little room for rounding in the kernel values.
_TOLERANCE = 2e-7
# Rounding errors average out over this many points, if they are some dozens of ulps apart.
_DITHERED_POINTS = 1024
_DITHER_ULPS = 256
# Centring puts one value of a discrete coordinate at 0, where the squares of small differences
# vanish in the sum over the coordinates. This shift, in smooth scales, moves it away.
_COMMON_OFFSET = 0.1234


def mmd(
    x: PyTree,
    y: PyTree,
    kernel: KernelLike,
    *,
    x_weights: Any = None,
    y_weights: Any = None,
    variables: Sequence[str] | None = None,
    sample_ndim: int | None = None,
) -> Float[Array, ""]:
    """The maximum mean discrepancy (not its square) between two samples.

    Takes time quadratic, and memory linear, in the number of points.

    Args:
        x: Any container that `thin` takes.
        y: Another sample with the same structure.
        kernel: A `Kernel`, or a function of two points.
        x_weights: Weights for `x`, in any scale and with a positive sum, or their name.
        y_weights: The same for `y`.
        variables: As for `thin`; by default those that the kernel was scaled to.
        sample_ndim: As for `thin`.
    """
    x_source, y_source = open_sample_pair(
        x,
        y,
        x_weights=x_weights,
        y_weights=y_weights,
        variables=variables,
        sample_ndim=sample_ndim,
        kernel=convert_to_kernel(kernel),
    )
    with use_data_device(x_source.table, y_source.table):
        draw_count = x_source.table.draws + y_source.table.draws
        _check_resource_limits("mmd", draw_count, x_source.table.dimension)
    first = read_sample(x_source, SIGNED_WEIGHTS, points_include_scores=True)
    second = read_sample(y_source, SIGNED_WEIGHTS, points_include_scores=True)
    return raise_at_run_time(
        compute_sample_mmds(first, [second]).reshape(()),
        first.deferred_checks + second.deferred_checks,
    )


def ksd(
    x: PyTree,
    scores: PyTree,
    kernel: KernelLike | None = None,
    *,
    weights: Any = None,
    variables: Sequence[str] | None = None,
    sample_ndim: int | None = None,
) -> Float[Array, ""]:
    """The kernel Stein discrepancy (not its square) between a sample and a density.

    Takes time quadratic, and memory linear, in the number of points.

    Args:
        x: Any container that `thin` takes.
        scores: The gradient of the log density at each draw, structured like `x`.
        kernel: A `Stein` kernel or its base. The default is the one that `thin` would scale to
            `x` and its scores. To compare samples, pass one kernel for all, such as a coreset's.
        weights: Weights for `x`, in any scale and with a positive sum, or their name.
        variables: As for `thin`; by default those that the kernel was scaled to.
        sample_ndim: As for `thin`.
    """
    source = open_sample(
        x, "x", weights=weights, variables=variables, sample_ndim=sample_ndim, kernel=kernel
    )
    with use_data_device(source.table):
        _check_resource_limits("ksd", source.table.draws, 2 * source.table.dimension)
    source = source._replace(scores=open_flat_scores(scores, source.table))
    sample = read_sample(source, SIGNED_WEIGHTS)
    if kernel is None:
        sample = replace(sample, user_kernel=debias_sample_unchecked(sample).kernel)
    return raise_at_run_time(compute_sample_ksd(sample), sample.deferred_checks)


def compute_sample_ksd(sample: PreparedSample) -> Float[Array, ""]:
    return run_compiled(
        _compute_ksd, replace(build_stein_measure(sample), weights=sample.get_weights())
    )


def compute_sample_mmds(
    sample: PreparedSample, others: list[PreparedSample]
) -> Float[Array, " others"]:
    """The MMD to each of several samples of one length, which share its quadratic term."""
    centring = build_shared_centring(sample, *others)
    x, *ys = (centring.compute_points(each.table) for each in (sample, *others))
    other_weights = [other.get_weights() for other in others]
    arguments = (
        centring.translate_kernel(sample.kernel),
        x,
        get_array_namespace(*ys).stack(ys),
        sample.get_weights(),
        get_array_namespace(*other_weights).stack(other_weights),
    )
    # The work is quadratic and the data only linear, so devices share tiles, not points.
    if sharding := get_row_sharding([leaf for s in (sample, *others) for leaf in s.table.leaves]):
        return run_on_shards(_compute_sharded_mmds, sharding, None, *arguments)
    return run_compiled(_compute_mmds, *arguments, ())


def _compute_sharded_mmds(
    axes: tuple[str, ...], _: None, *arguments: Any
) -> Float[Array, " others"]:
    return run_compiled(_compute_mmds, *arguments, axes)


def _check_resource_limits(task: str, draw_count: int, dimension: int) -> None:
    advice = "Thin the samples first, or use report, which takes linear time."
    check_evaluation_count(draw_count**2 / 2, f"{task} on {draw_count:,} draws", advice)
    check_sample_memory(draw_count, dimension, task, advice)


def _compute_ksd(backend: BackendConfig, measure: Measure) -> Float[Array, ""]:
    operator = GramOperator(measure.kernel, measure.points, backend, _TOLERANCE)
    points = WeightedPoints(make_indices(len(operator)), measure.masses())
    squared = compute_bilinear_form(operator, points).high
    return _compute_root(squared) / points.weights.sum()


def _compute_root(squared: Array) -> Array:
    """Rounding can leave a square just below zero, where the root has no gradient."""
    return jnp.where(jnp.isnan(squared), jnp.nan, compute_safe_sqrt(squared))


def _compute_mmds(
    backend: BackendConfig,
    kernel: Kernel,
    x: Shaped[Array, "n d"],
    ys: Shaped[Array, "others m d"],
    x_weights: Float[Array, " n"],
    y_weights: Float[Array, "others m"],
    axes: tuple[str, ...],
) -> Float[Array, " others"]:
    x, x_weights = _dither_points(kernel, x, x_weights)
    ys, y_weights = jax.vmap(partial(_dither_points, kernel))(ys, y_weights)
    kernel = convert_to_tiled_kernel(kernel)
    operator = GramOperator(
        kernel.subtract_constant(),
        jnp.concatenate([x, *ys]),
        # Sums of squared differences drop tiny terms outright, where a product rounds evenly.
        replace(backend, max_exact_dimension=0),
        # A cusp would magnify the rounding of distances.
        tolerance=0 if kernel.get_smooth_scale(x.shape[1]) is None else _TOLERANCE,
    )
    left = WeightedPoints(jnp.arange(len(x)), x_weights.astype(operator.dtype))
    within_left = compute_bilinear_form(operator, left, axes=axes)
    left_scale = 1 / left.weights.sum()

    def compute_mmd(right: WeightedPoints) -> Array:
        within_right = compute_bilinear_form(operator, right, axes=axes)
        between = compute_bilinear_form(operator, left, right, axes=axes)
        right_scale = 1 / right.weights.sum()
        return _compute_root(
            _compute_mean_witness(within_left, between, left_scale, right_scale)
            + _compute_mean_witness(within_right, between, right_scale, left_scale)
        )

    y_indices = len(x) + jnp.arange(y_weights.size).reshape(y_weights.shape)
    return lax.map(compute_mmd, WeightedPoints(y_indices, y_weights.astype(operator.dtype)))


def _compute_mean_witness(
    within: CompensatedFloat, between: CompensatedFloat, scale: Array, other_scale: Array
) -> Float[Array, ""]:
    """The mean over one sample of its own embedding less the other's.

    `within` and `between` are weighted sums of the kernel. A scale is 1 / a sample's total weight.
    """
    own_part = multiply_compensated(within, scale)
    other_part = multiply_compensated(between, -other_scale)
    return scale * add_compensated(own_part, other_part).high


def _dither_points(kernel: Kernel, points: Array, weights: Array) -> tuple[Array, Array]:
    """Copies of the points, perturbed far too little to matter but enough to round differently.

    Few points, or repeated ones, give few distinct kernel values, whose rounding errors
    would otherwise be as large as a small squared MMD.
    """
    scale = convert_to_tiled_kernel(kernel).get_smooth_scale(points.shape[1])
    if scale is None or points.dtype != jnp.float32:
        return points, weights
    copy_count = ceil_div(_DITHERED_POINTS, len(points))
    points = jnp.repeat(points, copy_count, axis=0)
    weights = jnp.repeat(weights, copy_count)
    # Multiples of an odd number wrap around evenly, so nearby perturbations cancel.
    strides = np.random.default_rng(0).integers(2**28, 2**31, (1, points.shape[1]), np.int32) | 1
    phases = (jnp.arange(len(points), dtype=jnp.int32)[:, None] * strides).astype(points.dtype)
    offsets = phases * (2.0**-32 * _DITHER_ULPS * np.finfo(np.float32).eps)
    if kernel.shift_invariant:
        offsets += _COMMON_OFFSET
    return points + offsets * lax.stop_gradient(scale).reshape(1, -1).astype(points.dtype), weights
