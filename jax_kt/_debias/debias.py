"""Compute the weights under which a sample represents the density of its scores.

The steps are to screen out far burn-in, fit an exponential tilt on a subset, correct it by passes
over the whole sample, and check the result.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from .._backend.arrays import AnyArray, get_array_namespace
from .._backend.config import BackendConfig
from .._input.sample import PreparedSample
from .._statistics.resampling import sample_stratified
from .._summary.subset import make_fixed_permutation
from .._validation import DeferredChecks, is_traced
from .diagnostics import (
    Diagnostics,
    FitResult,
    compute_diagnostics,
    has_wrong_sign,
    require_correct_sign,
    require_valid_fit,
)
from .draws import DrawReader, ScoredDraws, run_generic
from .newton import MIN_FACTOR
from .screening import Bulk, ScreenedWeights, compute_screened_weights, estimate_bulk, measure_draws
from .tilt import (
    FeatureTotals,
    FitSettings,
    Subset,
    TiltParameters,
    apply_tilt,
    compute_dual_gradient,
    fit_tilt,
    refit_tilt,
)

# The most draws in a subset, and the most values in them unless that leaves too few draws.
_MAX_SUBSET_SIZE = 2**14
_MAX_SUBSET_VALUE_COUNT = 2**24
_PILOT_SIZE = 1024
_MAX_REFITS = 2


class _Fit(NamedTuple):
    result: FitResult
    pilot: ScoredDraws
    subset: Subset
    subset_indices: Int[AnyArray, " m"]


def debias_sample(sample: PreparedSample) -> PreparedSample:
    """The sample with the weights nearest to its own that satisfy Stein's identity.

    If the result cannot be trusted, this raises, or when traced adds to `deferred_checks`.
    """
    weights, diagnostics = compute_debiased_weights(sample)
    checks = require_valid_fit(diagnostics, sample.table.labels)
    return replace(sample, weights=weights, deferred_checks=sample.deferred_checks + checks)


def debias_sample_unchecked(sample: PreparedSample) -> PreparedSample:
    """As `debias_sample`, for a sample whose weights only scale a kernel. It accepts any scores."""
    return replace(sample, weights=_fit_weights(sample).result.weights)


def compute_debiased_weights(sample: PreparedSample) -> tuple[Float[AnyArray, " n"], Diagnostics]:
    """The new weights, of which the largest is 1, and the results of the checks on them."""
    fit = _fit_weights(sample)
    diagnostics = run_generic(
        compute_diagnostics, fit.result, fit.pilot, fit.subset, fit.subset_indices
    )
    return fit.result.weights, diagnostics


def check_score_sign(sample: PreparedSample) -> DeferredChecks:
    """The one check of `debias_sample` that also applies to methods that use scores directly."""
    pilot = _read_pilot(_make_reader(sample), abs(sample.get_weights()))
    return require_correct_sign(run_generic(has_wrong_sign, pilot))


def _fit_weights(sample: PreparedSample) -> _Fit:
    reader = _make_reader(sample)
    dimension = sample.table.dimension
    prior = abs(sample.get_weights())
    pilot = _read_pilot(reader, prior)
    bulk = run_generic(estimate_bulk, pilot)
    statistics, off_centre_weights = reader.run_pass(measure_draws, bulk, prior)
    screened = run_generic(compute_screened_weights, statistics, prior, dimension)
    adjustable = screened.adjustable
    settings = run_generic(_make_settings, bulk, off_centre_weights, adjustable)

    subset_size = int(np.clip(_MAX_SUBSET_VALUE_COUNT // dimension, _PILOT_SIZE, _MAX_SUBSET_SIZE))
    # The fit ignores the draws of fixed weight, but the boundary check needs them.
    screened_weights = adjustable + screened.fixed
    indices, subset = _read_subset(reader, adjustable, screened_weights, subset_size)
    tilt = run_generic(fit_tilt, subset, settings)
    tilted, totals = reader.run_pass(apply_tilt, tilt, adjustable)
    for _ in range(_MAX_REFITS if len(prior) > subset_size else 0):
        if not is_traced(totals) and _has_converged(tilt, totals, len(prior)):
            break
        _, influential = _read_subset(reader, adjustable, tilted.influences, subset_size)
        tilt = run_generic(refit_tilt, tilt, influential, totals)
        tilted, totals = reader.run_pass(apply_tilt, tilt, adjustable)
    weights = run_generic(_combine_weights, prior, screened, tilted.weights)
    result = FitResult(
        prior=prior,
        screened_weights=screened_weights,
        weights=weights,
        totals=totals,
        bulk=bulk,
        settings=settings,
    )
    return _Fit(result, pilot=pilot, subset=subset, subset_indices=indices)


def _make_reader(sample: PreparedSample) -> DrawReader:
    assert sample.scores is not None
    centred = sample if sample.centred else replace(sample, centred=True)
    return DrawReader(sample.table, sample.scores, centred.centring)


def _read_pilot(reader: DrawReader, weights: Float[AnyArray, " n"]) -> ScoredDraws:
    """Draws in proportion to `weights`, in random order."""
    return reader.read_rows(run_generic(_select_pilot, weights), weights)


def _select_pilot(backend: BackendConfig, weights: Float[AnyArray, " n"]) -> Int[AnyArray, " m"]:
    return sample_stratified(weights, _PILOT_SIZE)[make_fixed_permutation(_PILOT_SIZE)]


def _read_subset(
    reader: DrawReader,
    weights: Float[AnyArray, " n"],
    importances: Float[AnyArray, " n"],
    size: int,
) -> tuple[Int[AnyArray, " m"], Subset]:
    """All draws if there are at most `size`, and else `size` in proportion to `importances`."""
    if len(weights) <= size:
        indices = np.arange(len(weights), dtype=np.int32)
        multiplicities = np.ones(len(weights), weights.dtype)
    else:
        indices, multiplicities = run_generic(_select_subset, importances, size)
    return indices, Subset(reader.read_rows(indices, weights), multiplicities)


def _select_subset(
    backend: BackendConfig, importances: Float[AnyArray, " n"], size: int
) -> tuple[Int[AnyArray, " m"], Float[AnyArray, " m"]]:
    indices = sample_stratified(importances, size)
    return indices, importances.sum() / (size * importances[indices])


def _make_settings(
    backend: BackendConfig,
    bulk: Bulk,
    off_centre_weights: Float[AnyArray, " d"],
    weights: Float[AnyArray, " n"],
) -> FitSettings:
    # However biased the sample, the weight stays spread over at least sqrt(n) draws.
    max_weight = weights.sum() / (weights > 0).sum(dtype=weights.dtype) ** 0.5
    return FitSettings(
        scale=bulk.scale,
        varying=(off_centre_weights > 0).astype(weights.dtype),
        max_weight=max_weight,
        burn_in_direction=bulk.burn_in_direction,
    )


def _has_converged(tilt: TiltParameters, totals: FeatureTotals, draw_count: int) -> bool:
    """Whether the fit's error is well below the Monte Carlo error of the whole sample."""
    gradient = compute_dual_gradient(*jax.device_get((tilt, totals)))
    return bool(np.square(gradient).mean() < 0.25 / draw_count)


def _combine_weights(
    backend: BackendConfig,
    prior: Float[AnyArray, " n"],
    screened: ScreenedWeights,
    tilted_weights: Float[AnyArray, " n"],
) -> Float[AnyArray, " n"]:
    xp = get_array_namespace(prior, tilted_weights)
    weights = tilted_weights * (screened.adjustable.sum() / tilted_weights.sum()) + screened.fixed
    # Every draw that had weight keeps a tiny one, so that there are enough to select from.
    weights = xp.where(prior > 0, xp.maximum(weights / weights.max(), MIN_FACTOR), 0)
    return weights.astype(prior.dtype)
