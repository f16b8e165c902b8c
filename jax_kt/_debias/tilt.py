"""Exponential tilting: the least change of weights under which the Stein features have mean zero.

The change is least in relative entropy. That matters because scores say nothing about the masses
of far-apart modes, which must therefore stay as the sample has them.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .._backend.arrays import AnyArray, get_array_namespace
from .._backend.config import BackendConfig
from .._backend.control_flow import run_until_done, set_at
from .._statistics.resampling import sample_stratified
from .draws import PassResult, ScoredDraws
from .features import (
    BURN_IN_INDEX,
    CONSTANT_INDEX,
    VIRIAL_INDEX,
    FeatureMap,
    Features,
    compute_features,
    fit_feature_map,
    trim_outliers,
)
from .newton import DualProblem, compute_factors, compute_penalty_gradient, solve_dual

_RADIAL_FIELD_COUNT = 128
_MAX_NEWTON_STEPS = 24
_MAX_REFIT_NEWTON_STEPS = 6
# Pilot fits only locate the density's mass, so they use fewer draws, fields and steps.
_PILOT_DRAW_COUNT = 1024
_PILOT_RADIAL_FIELD_COUNT = 32
_MAX_PILOT_NEWTON_STEPS = 10
_MAX_PILOT_FITS = 3
# The pilot fits end when one changes the probabilities by less than this total variation.
_PILOT_TOLERANCE = 0.2


class FitSettings(NamedTuple):
    scale: Float[AnyArray, " d"]
    """A rough scale for each coordinate."""
    varying: Float[AnyArray, " d"]
    """0 for a coordinate that is constant in the whole sample, else 1."""
    max_weight: Float[AnyArray, ""]
    """The most weight that a light draw may be given."""
    burn_in_direction: Float[AnyArray, " d"]
    """As in `Bulk`."""


class Subset(NamedTuple):
    """Some draws with their prior weights, which represent the whole sample."""

    draws: ScoredDraws
    multiplicities: Float[AnyArray, " n"]
    """How many of the sample's draws each one represents."""


class TiltParameters(NamedTuple):
    feature_map: FeatureMap
    max_weight: Float[AnyArray, ""]
    feature_scales: Float[AnyArray, " r"]
    """The factors that standardise the features."""
    penalties: Float[AnyArray, " r"]
    dual_variables: Float[AnyArray, " r"]
    """The coefficients of the standardised features in the logarithm of a draw's weight."""


class TiltedWeights(NamedTuple):
    weights: Float[AnyArray, " n"]
    influences: Float[AnyArray, " n"]
    """In proportion to each draw's effect on a fit."""


class FeatureTotals(NamedTuple):
    feature_sums: Float[AnyArray, " r"]
    """The sum of each standardised feature under the tilted weights."""
    prior_sum: Float[AnyArray, ""]

    @property
    def residuals(self) -> Float[AnyArray, " r"]:
        """How far each constraint is from holding, in standard deviations of its feature."""
        return self.feature_sums / self.prior_sum - _get_targets(self.feature_sums)


class _PilotState(NamedTuple):
    probabilities: Float[AnyArray, " n"]
    has_converged: Bool[AnyArray, ""]


def fit_tilt(backend: BackendConfig, subset: Subset, settings: FitSettings) -> TiltParameters:
    """Pilot fits first find the density's mass, around which the final fit has its fields."""
    draws = subset.draws
    xp = draws.xp
    prior = draws.weights * subset.multiplicities
    effective_size = xp.square(prior.sum()) / (prior @ draws.weights)
    pilot_indices = sample_stratified(prior, _PILOT_DRAW_COUNT)
    pilot_draws = draws.select_draws(pilot_indices)
    pilot = Subset(pilot_draws, 1 / pilot_draws.weights)

    def fit_pilot(state: _PilotState) -> _PilotState:
        tilt = _fit_once(
            backend,
            pilot,
            state.probabilities[pilot_indices] / prior[pilot_indices],
            settings,
            effective_size=xp.minimum(effective_size, _PILOT_DRAW_COUNT),
            radial_field_count=_PILOT_RADIAL_FIELD_COUNT,
            max_step_count=_MAX_PILOT_NEWTON_STEPS,
        )
        features = compute_features(tilt.feature_map, draws)
        weights = prior * _compute_tilt_factors(tilt, draws, features)
        probabilities = weights / weights.sum()
        change = xp.abs(probabilities - state.probabilities).sum() / 2
        return _PilotState(probabilities, has_converged=change < _PILOT_TOLERANCE)

    state = run_until_done(
        xp,
        fit_pilot,
        _PilotState(prior / prior.sum(), has_converged=xp.asarray(False)),
        is_done=lambda state: state.has_converged,
        max_step_count=_MAX_PILOT_FITS,
        static_trip_count=backend.is_accelerator,
    )
    return _fit_once(
        backend,
        subset,
        state.probabilities,
        settings,
        effective_size=effective_size,
        radial_field_count=_RADIAL_FIELD_COUNT,
        max_step_count=_MAX_NEWTON_STEPS,
    )


def apply_tilt(tilt: TiltParameters, draws: ScoredDraws) -> PassResult:
    """The `TiltedWeights` of `draws`, and their `FeatureTotals`."""
    features = compute_features(tilt.feature_map, draws)
    weights = draws.weights * _compute_tilt_factors(tilt, draws, features)
    marginal_count = len(features.marginal)
    leverages = tilt.feature_scales[:marginal_count] ** 2 @ features.marginal**2 / marginal_count
    # Draws that lost their weight keep some influence, so that a refit can restore it.
    influences = weights * (1 + draws.xp.minimum(leverages, 1e12)) + 0.05 * draws.weights
    totals = FeatureTotals(
        features.sum_weighted(weights) * tilt.feature_scales, draws.weights.sum()
    )
    return PassResult(TiltedWeights(weights, influences), totals)


def refit_tilt(
    backend: BackendConfig, tilt: TiltParameters, subset: Subset, totals: FeatureTotals
) -> TiltParameters:
    """Fit again on `subset`, with its sampling error cancelled by the whole sample's `totals`."""
    draws = subset.draws
    features = compute_features(tilt.feature_map, draws)
    values = features.build_matrix()
    values *= tilt.feature_scales[:, None]
    prior = draws.weights * subset.multiplicities / totals.prior_sum
    max_factors = _get_max_factors(tilt.max_weight, draws, features)
    subset_sums = values @ (prior * compute_factors(tilt.dual_variables @ values, max_factors))
    problem = DualProblem(
        values, prior, max_factors, targets=subset_sums - totals.residuals, penalties=tilt.penalties
    )
    solution = solve_dual(backend, problem, tilt.dual_variables, _MAX_REFIT_NEWTON_STEPS)
    return tilt._replace(dual_variables=solution.dual_variables)


def compute_dual_gradient(tilt: TiltParameters, totals: FeatureTotals) -> Float[AnyArray, " r"]:
    """The gradient on the whole sample, which is zero once the fit has converged."""
    return totals.residuals + compute_penalty_gradient(tilt.dual_variables, tilt.penalties)


def _fit_once(
    backend: BackendConfig,
    subset: Subset,
    target_weights: Float[AnyArray, " n"],
    settings: FitSettings,
    *,
    effective_size: Float[AnyArray, ""],
    radial_field_count: int,
    max_step_count: int,
) -> TiltParameters:
    """A tilt whose fields are fitted to `target_weights`, an estimate of the result."""
    draws = subset.draws
    xp = draws.xp
    prior = draws.weights * subset.multiplicities
    prior = prior / prior.sum()
    probabilities = trim_outliers(draws.points, target_weights)
    feature_map = fit_feature_map(
        draws._replace(weights=prior),
        probabilities,
        scale=settings.scale,
        varying=settings.varying,
        radial_field_count=radial_field_count,
        burn_in_direction=settings.burn_in_direction,
    )
    features = compute_features(feature_map, draws)
    values = features.build_matrix()
    scales = 1 / xp.sqrt(xp.maximum(xp.square(values) @ probabilities, 1e-12))
    scales = set_at(scales, VIRIAL_INDEX, (2 * len(draws.points)) ** -0.5)
    values *= scales[:, None]

    # Constraints soften as their number nears that of the draws, which could not satisfy them all.
    # The total weight stays exact, and so nearly does the virial, which does not saturate.
    softness = 1 / effective_size + (len(scales) / effective_size) ** 3
    penalties = set_at(softness * xp.ones_like(scales), CONSTANT_INDEX, 0)
    penalties = set_at(penalties, VIRIAL_INDEX, 0.01 / effective_size)
    # The end of burn-in shifts every coordinate a little, and soft constraints would allow that.
    penalties = set_at(penalties, BURN_IN_INDEX, 1 / effective_size)
    max_factors = _get_max_factors(settings.max_weight, draws, features)
    problem = DualProblem(values, prior, max_factors, _get_targets(scales), penalties)
    solution = solve_dual(backend, problem, xp.zeros_like(scales), max_step_count)
    return TiltParameters(
        feature_map, settings.max_weight, scales, penalties, solution.dual_variables
    )


def _compute_tilt_factors(
    tilt: TiltParameters, draws: ScoredDraws, features: Features
) -> Float[AnyArray, " n"]:
    log_factors = features.combine_rows(tilt.dual_variables * tilt.feature_scales)
    return compute_factors(log_factors, _get_max_factors(tilt.max_weight, draws, features))


def _get_targets(feature_vector: Float[AnyArray, " r"]) -> Float[np.ndarray, " r"]:
    """The required means: 1 for the constant, and 0 for the Stein features."""
    return (np.arange(len(feature_vector)) == CONSTANT_INDEX).astype(feature_vector.dtype)


def _get_max_factors(
    max_weight: Float[AnyArray, ""], draws: ScoredDraws, features: Features
) -> Float[AnyArray, " n"]:
    xp = get_array_namespace(max_weight, *draws)
    central_factors = xp.maximum(max_weight / xp.maximum(draws.weights, 1e-25), 4)
    return 1.1 + central_factors * features.centrality
