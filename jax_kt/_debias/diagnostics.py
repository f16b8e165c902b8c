"""Decide whether the debiased weights can be trusted, and raise an error if they cannot."""

import math
from typing import NamedTuple

from jaxtyping import Bool, Float, Int

from .._backend.arrays import AnyArray, ceil_div
from .._backend.config import BackendConfig
from .._validation import DeferredChecks, is_traced, require
from .boundary import format_projection, measure_boundary_evidence
from .checked_draws import MIN_CHECKED_DRAW_COUNT, PERIOD_COUNT, CheckedDraws, count_distinct
from .draws import ScoredDraws
from .features import BURN_IN_INDEX, FIRST_LOCATION_INDEX, trim_outliers
from .noise import estimate_noise
from .screening import Bulk
from .tilt import FeatureTotals, FitSettings, Subset
from .whitening import fit_whitening

# A location or scale constraint may be violated by this many standard deviations of its feature,
# plus the sample's Monte Carlo error, up to the maximum. At 1, the fit has had no effect at all.
_RESIDUAL_TOLERANCE = 0.1
_MAX_RESIDUAL = 0.95
_MIN_EFFECTIVE_SIZE = 10
# In standard deviations, the largest shift towards the burn-in that the weights may leave.
_MAX_BURN_IN_SHIFT = 0.25


class Diagnostics(NamedTuple):
    """Which checks failed, and the figures that their error messages give."""

    has_wrong_sign: Bool[AnyArray, ""]
    has_boundary: Bool[AnyArray, ""]
    is_noisy: Bool[AnyArray, ""]
    has_collapsed: Bool[AnyArray, ""]
    has_not_converged: Bool[AnyArray, ""]
    has_residual_burn_in: Bool[AnyArray, ""]
    burn_in_shift: Float[AnyArray, ""]
    boundary_index: Int[AnyArray, ""]
    noise_bias: Float[AnyArray, ""]
    effective_size: Float[AnyArray, ""]
    residual: Float[AnyArray, ""]
    residual_coordinate: Int[AnyArray, ""]


class FitResult(NamedTuple):
    """What the checks need to know about the whole sample."""

    prior: Float[AnyArray, " n"]
    screened_weights: Float[AnyArray, " n"]
    weights: Float[AnyArray, " n"]
    totals: FeatureTotals
    bulk: Bulk
    settings: FitSettings


def compute_diagnostics(
    backend: BackendConfig,
    fit: FitResult,
    pilot: ScoredDraws,
    subset: Subset,
    indices: Int[AnyArray, " m"],
) -> Diagnostics:
    """Check `fit`, using the `subset` at ascending row `indices` where draws are needed."""
    xp = subset.draws.xp
    checked = _prepare_checked_draws(fit, subset, indices)
    evidence = measure_boundary_evidence(checked, fit.bulk.is_continuous)
    noise = estimate_noise(checked)

    dimension = len(fit.bulk.centre)
    residuals = fit.totals.residuals[FIRST_LOCATION_INDEX : FIRST_LOCATION_INDEX + 2 * dimension]
    residuals = xp.where(fit.bulk.is_continuous[None], xp.abs(residuals).reshape(2, -1), 0)
    prior_size = _compute_effective_size(fit.prior)
    effective_size = _compute_effective_size(fit.weights)
    is_checkable = checked.is_distinct.sum() >= MIN_CHECKED_DRAW_COUNT
    # Scores point back towards the density, so a shift makes the mean of this feature negative.
    burn_in_shift = -fit.totals.residuals[BURN_IN_INDEX]
    return Diagnostics(
        has_wrong_sign=has_wrong_sign(backend, pilot),
        has_boundary=evidence.max() > 1,
        is_noisy=noise.is_harmful,
        has_collapsed=~(effective_size >= xp.minimum(_MIN_EFFECTIVE_SIZE, prior_size / 10)),
        has_not_converged=is_checkable & ~_is_within_tolerance(residuals, checked),
        has_residual_burn_in=is_checkable & (burn_in_shift > _MAX_BURN_IN_SHIFT),
        burn_in_shift=burn_in_shift,
        # The projections that have names come first.
        boundary_index=(evidence > xp.maximum(1, evidence.max() / 2)).argmax(),
        noise_bias=noise.bias,
        effective_size=effective_size,
        residual=residuals.max(),
        residual_coordinate=residuals.argmax() % dimension,
    )


def require_valid_fit(diagnostics: Diagnostics, labels: list[str]) -> DeferredChecks:
    """Raise for the first failed check, most specific first, or defer them all if traced."""
    if is_traced(diagnostics):
        boundary = "some direction"
        noise_bias = ""
        effective_size = ""
        residual = ""
        burn_in_shift = f"over {_MAX_BURN_IN_SHIFT}"
    else:
        boundary = format_projection(int(diagnostics.boundary_index), labels)
        noise_bias = f" of up to {float(diagnostics.noise_bias):.2f} standard deviations"
        effective_size = f" ({float(diagnostics.effective_size):.1f} effective draws)"
        burn_in_shift = f"{float(diagnostics.burn_in_shift):.2f}"
        label = labels[int(diagnostics.residual_coordinate)]
        residual = f" by {float(diagnostics.residual):.2f} standard deviations near {label}"
    advice = (
        "Check that the chain has reached the density and covers it, that the scores belong to "
        "these draws and coordinates, and that no parameter has a boundary. Otherwise run the "
        "chain for longer, or omit scores=."
    )
    return [
        *require_correct_sign(diagnostics.has_wrong_sign),
        *require(
            ~diagnostics.has_boundary,
            f"The draws end at a hard edge: there is a boundary in {boundary}. scores= needs a "
            "density that falls to zero at its boundaries. Transform bounded, ordered or simplex "
            "parameters to unconstrained ones and pass the scores of those, or omit scores=.",
        ),
        *require(
            ~diagnostics.is_noisy,
            "scores are noisy, as minibatch gradients are: nearby draws have unrelated scores. "
            f"The weights would fit the noise and leave a bias{noise_bias}. Pass the exact "
            "gradient of the log density at each draw, in the order of the draws, or omit scores=.",
        ),
        *require(
            ~diagnostics.has_collapsed,
            f"The weights from scores= collapsed onto a few draws{effective_size}. {advice}",
        ),
        *require(
            ~diagnostics.has_not_converged,
            "The weights from scores= did not converge: on the whole sample they violate Stein's "
            f"identity{residual}. {advice}",
        ),
        *require(
            ~diagnostics.has_residual_burn_in,
            "The weights from scores= did not converge: the chain's burn-in has not ended, and the "
            f"weighted mean is still {burn_in_shift} standard deviations from the density's, "
            "towards the start of the chain. Run the chain for longer.",
        ),
    ]


def has_wrong_sign(backend: BackendConfig, pilot: ScoredDraws) -> Bool[AnyArray, ""]:
    """Whether scores increase with position, for draws from all over the sample in random order."""
    xp = pilot.xp
    points, scores, _ = pilot
    terms = (points - xp.roll(points, 1, axis=1)) * (scores - xp.roll(scores, 1, axis=1))
    products = terms.sum(axis=0)
    # The pilot of a short sample repeats its draws.
    distinct_count = count_distinct(points.sum(axis=0)[None])[0]
    margin = 0.1 + distinct_count**-0.5
    # Heavy tails and far modes can each fail one of these tests, but not all three.
    return (
        (distinct_count >= MIN_CHECKED_DRAW_COUNT)
        & ((products > 0).sum() > (0.5 + margin) * (products != 0).sum())
        & (products.sum() > 0)
        & (((points * scores).sum(axis=0) > 0).mean() > 0.45)
    )


def require_correct_sign(is_wrong: Bool[AnyArray, ""]) -> DeferredChecks:
    return require(
        ~is_wrong,
        "scores point away from the samples, so their sign is wrong. Pass the gradient of the "
        "log density, not of the potential energy, which is its negative. A parameter with a "
        "boundary can look like this too: pass it unconstrained.",
    )


def _prepare_checked_draws(
    fit: FitResult, subset: Subset, indices: Int[AnyArray, " m"]
) -> CheckedDraws:
    xp = subset.draws.xp
    points = subset.draws.points
    prior = subset.draws.weights * subset.multiplicities
    draws = subset.draws._replace(weights=prior / prior.sum())
    weights = xp.where(prior > 0, fit.weights[indices] * subset.multiplicities, 0)
    is_repeat = xp.pad((points[:, 1:] == points[:, :-1]).all(axis=0), (1, 0))
    probabilities = trim_outliers(points, draws.weights)
    return CheckedDraws(
        draws,
        whitening=fit_whitening(draws, probabilities, fit.settings.scale, fit.settings.varying),
        probabilities=weights / weights.sum(),
        is_distinct=(fit.screened_weights[indices] > 0) & ~is_repeat,
        periods=xp.asarray(indices // ceil_div(len(fit.prior), PERIOD_COUNT)),
    )


def _is_within_tolerance(
    residuals: Float[AnyArray, "2 d"], checked: CheckedDraws
) -> Bool[AnyArray, ""]:
    """A short chain has too few independent draws to satisfy the constraints, but is not wrong.

    `residuals` are those of the location constraints, and those of the scale constraints.
    """
    xp = checked.draws.xp
    dimension = residuals.shape[1]
    points = checked.whitening.standardise_draws(checked.draws).points
    variances = 1 / xp.maximum(checked.estimate_effective_sizes(points), 1)
    # One coordinate's estimate is rough, so none counts as better than the average.
    errors = xp.sqrt(xp.maximum(variances, variances.mean()))
    largest_z_score = 1 + math.sqrt(2 * math.log(residuals.size))
    tolerances = xp.minimum(_RESIDUAL_TOLERANCE + largest_z_score * errors, _MAX_RESIDUAL)
    is_each_small = (residuals <= tolerances[None]).all(axis=1)
    typical_tolerance = _RESIDUAL_TOLERANCE + (1 + 2 / dimension**0.5) * errors.mean()
    is_typical_small = xp.sqrt(xp.square(residuals).mean(axis=1).max()) <= typical_tolerance
    # Fewer independent draws than this do not span the density in every direction.
    can_test_scales = 1 / variances.mean() >= 2 * dimension + MIN_CHECKED_DRAW_COUNT
    return is_each_small[0] & (~can_test_scales | (is_each_small[1] & is_typical_small))


def _compute_effective_size(weights: Float[AnyArray, " n"]) -> Float[AnyArray, ""]:
    probabilities = weights / weights.sum()
    return 1 / (probabilities @ probabilities)
