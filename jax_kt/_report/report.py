"""`report`: measure the errors of one coreset, beside those of standard thinning."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Array, Float, PyTree

from .._coreset import Coreset, get_target_sample, open_coreset_sample
from .._discrepancy import compute_sample_ksd
from .._input.sample import PreparedSample
from .._input.tabulation import read_aligned_values
from .._kernels.base import convert_to_tiled_kernel
from .._validation import is_traced
from .columns import (
    Moments,
    compute_moments,
    get_normalised_weights,
    iterate_columns,
    iterate_projections,
)
from .diagnostics import compute_effective_sizes, find_uncovered_region, read_sampler_records
from .marginals import Subset, compare_columns, compute_worths
from .reference import compute_mmds, move_sample_to_host, read_host_sample, select_standard_indices
from .result import Errors, Report


def report(
    samples: PyTree, coreset: Coreset, *, weights: Any = None, scores: PyTree | None = None
) -> Report:
    """Measure how well a coreset represents its sample, and compare it with standard thinning.

    For long samples the time is linear in the number of draws. This function cannot run under
    `jax.jit` or `jax.vmap`.

    Args:
        samples: The sample that was passed to `thin`.
        coreset: The result of `thin`, `reweight` or a `Stream`. It determines the variables, the
            kernel and the sample's weights.
        weights: The sample's weights. Only a coreset from a weighted `Stream` needs them again.
        scores: The sample's scores. Only a coreset from a `Stream` with scores needs them again.

    Returns:
        A `Report`, which prints as a table, renders in notebooks, and has a `plot` method.
    """
    if is_traced(coreset):
        raise TypeError("report runs only outside jit and vmap, but coreset is traced.")
    source = open_coreset_sample(samples, coreset, weights=weights, scores=scores)
    coreset_weights = np.asarray(coreset.weights)
    if not np.isfinite(coreset_weights).all():
        raise ValueError(
            "coreset.weights are NaN, because thin was given invalid values with throw=False."
        )
    input_sample = read_host_sample(source)
    target = get_target_sample(input_sample, coreset)
    is_debiased = target is not input_sample
    target = move_sample_to_host(target)

    indices = np.asarray(coreset.indices)
    standard_indices = select_standard_indices(input_sample, len(indices))
    point_sets = [
        target.select_draws(indices, coreset_weights),
        target.select_draws(standard_indices),
    ]
    mmds = compute_mmds(target, point_sets)
    # The host computes everything else while the device computes the MMDs.
    moments = compute_moments(target)
    records = read_sampler_records(samples, input_sample)
    effective_sizes = compute_effective_sizes(target, is_sorted=records.is_nested_sampling)
    uncovered_region = find_uncovered_region(target, point_sets[0], moments)
    errors, standard_errors = _measure_errors(
        target, moments, point_sets, index_sets=[indices, standard_indices], mmds=mmds.values
    )
    ksd = None if coreset.scores is None else _compute_ksd(target, point_sets[0], coreset.scores)
    result = Report(
        **vars(errors),
        standard=standard_errors,
        names=target.table.labels,
        estimated=mmds.is_estimated,
        effective_sizes=effective_sizes,
        divergences=records.divergence_count,
        uncovered=uncovered_region.fraction,
        _uncovered_example=uncovered_region.example,
        _sample=target,
        ksd=ksd,
    )
    if not is_debiased:
        return result
    input_moments = compute_moments(input_sample)
    input_sizes = compute_effective_sizes(input_sample, is_sorted=records.is_nested_sampling)
    return replace(
        result,
        mean_shift=(moments.mean - input_moments.mean) * input_moments.inverse_sd,
        sd_ratio=1 + (moments.sd - input_moments.sd) * input_moments.inverse_sd,
        _input_effective_sizes=input_sizes,
    )


def _measure_errors(
    target: PreparedSample,
    moments: Moments,
    point_sets: list[PreparedSample],
    *,
    index_sets: list[np.ndarray],
    mmds: Float[Array, " sets"],
) -> list[Errors]:
    """The errors of each of `point_sets`, whose rows in `target` are in `index_sets`."""
    weights = get_normalised_weights(target)
    subsets = list(map(Subset, index_sets, map(get_normalised_weights, point_sets)))
    coordinate_errors = compare_columns(iterate_columns(target.table), weights, subsets)
    projection_errors = compare_columns(iterate_projections(target, moments), weights, subsets)
    return [
        Errors(
            mmd=float(mmd),
            worths=compute_worths(coordinates, projections),
            mean=coordinates.mean,
            sd=coordinates.sd,
            quantile=coordinates.quantile,
            gap=coordinates.gap,
            _gap_bounds=coordinates.gap_bounds,
            _points=points,
        )
        for points, mmd, coordinates, projections in zip(
            point_sets, np.asarray(mmds), coordinate_errors, projection_errors, strict=True
        )
    ]


def _compute_ksd(target: PreparedSample, points: PreparedSample, scores: Any) -> float:
    kernel = target.kernel
    # A Stein kernel needs a differentiable base.
    tiled_kernel = convert_to_tiled_kernel(kernel)
    if not (tiled_kernel.fitted_gaussian or tiled_kernel.is_differentiable):
        kernel = target.gaussian
    score_table = read_aligned_values(scores, points.table, "scores")
    return float(compute_sample_ksd(replace(points, scores=score_table, user_kernel=kernel)))
