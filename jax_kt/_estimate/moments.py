"""Means and variances: the surrogate's over the sample, corrected by the runs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .calibration import Calibration
from .intervals import Expectation
from .model import Model, Output, OutputGroup
from .nodes import Nodes, select_nodes
from .population import Runs
from .quadrature import Quadrature

# The posterior covariance is evaluated between this many nodes.
_PROBE_COUNT = 256
# Simulations set the following factors of a mean's variance.
# The posterior variance counts as at least this fraction of the jackknife's.
_MIN_POSTERIOR_FRACTION = 0.05
# Noise that needs a transform has a long tail, whose variance most sets of runs understate.
_LONG_TAIL_FACTOR = 0.7
# With this many runs, the variance is doubled for the choices that tuning made.
_FEW_RUN_COUNT = 6
# The tails' variance is at most this multiple of the jackknife's.
_MAX_TAIL_RATIO = 3
# The variance of a coreset's own mean of a rough output, over that of independent draws.
_CORESET_VARIANCE_RATIO = 0.4
# The factors of the residuals' skewness, for an exact surrogate and for pure noise.
_SKEWNESS_FACTORS = (0.3, 2.0)
_EXTREME_RUN_COUNT = 3
_NORMAL_POINTS, _NORMAL_WEIGHTS = np.polynomial.hermite_e.hermegauss(5)
_NORMAL_WEIGHTS /= _NORMAL_WEIGHTS.sum()

Function = Callable[[np.ndarray], np.ndarray]


class Probes(NamedTuple):
    """A few of a quadrature's nodes, with the surrogate's joint uncertainty at them.

    Attributes:
        positions: Their indices among the quadrature's nodes.
        covariance: It has a zero diagonal. A probe represents many draws, so its covariance with
            itself would count far too much.
    """

    positions: np.ndarray
    nodes: Nodes
    sds: Float[np.ndarray, " p"]
    covariance: Float[np.ndarray, "p p"]


class NormalMoments(NamedTuple):
    """Of a function of normal variables. A slope is that of its regression on the variable."""

    means: Float[np.ndarray, " n"]
    variances: Float[np.ndarray, " n"]
    slopes: Float[np.ndarray, " n"]


class Integrand(NamedTuple):
    """One output, with its latent means at a quadrature's nodes."""

    model: Model
    quadrature: Quadrature
    probes: Probes
    output: Output
    calibration: Calibration
    predictions: Float[np.ndarray, " nodes"]


def iterate_integrands(
    model: Model, group: OutputGroup, quadrature: Quadrature
) -> Iterator[Integrand]:
    rows = model.population.read_rows(quadrature.nodes.indices)
    probes = None
    for output, predictions in group.iterate_predictions(rows):
        probes = probes or _select_probes(group, quadrature.nodes, rows, predictions)
        yield Integrand(model, quadrature, probes, output, output.calibrate_errors(), predictions)


def estimate_expectation(integrand: Integrand, function: Function) -> Expectation:
    """The mean over the sample of `function` of the output."""
    model, quadrature, probes, output, calibration, predictions = integrand
    runs = model.runs
    nodes = quadrature.nodes

    def compute_function(latent: np.ndarray) -> np.ndarray:
        return function(output.compute_values(latent))

    node_values = compute_function(predictions)
    probe_means = predictions[probes.positions]
    probe_sds = calibration.calibrate_predictions(probe_means, probes.sds).sds
    at_probes = compute_normal_moments(compute_function, probe_means, probe_sds)
    # The surrogate's uncertainty shifts the mean of a function that is not linear.
    convexity = probes.nodes.weights @ (at_probes.means - node_values[probes.positions])

    run_values = function(output.values)
    left_out_sds = calibration.calibrate_predictions(output.left_out, output.left_out_sds).sds
    left_out = compute_normal_moments(compute_function, output.left_out, left_out_sds)
    run_weights = runs.quadrature_weights
    if run_weights is None:
        run_weights = calibration.match_runs(predictions, nodes.weights)
    residuals = run_values - left_out.means
    # The surrogate has already absorbed this part of each residual.
    absorbed = left_out.slopes * (output.fitted - output.left_out)
    correction = run_weights @ (residuals - absorbed)
    value = float(runs.weights @ run_values + nodes.weights @ node_values + convexity + correction)

    sensitivities = probes.nodes.weights * at_probes.slopes * probe_sds / probes.sds
    posterior_variance = max(float(sensitivities @ probes.covariance @ sensitivities), 0)
    influences = run_weights * residuals
    jackknife_variance = max(float(influences @ influences), 1e-300)
    # The residuals show the error's skew mainly as far as they are noise that the surrogate leaves.
    noise_fraction = min(np.mean(residuals**2) / max(run_values.var(), 1e-300), 1)
    left_out_variance = (
        abs(run_weights) @ output.left_out_sds**2 / (abs(run_weights).sum() + 1e-300)
    )
    uncertainty_ratio = (probes.nodes.weights @ probes.sds**2 + 1e-100) / (
        left_out_variance + 1e-100
    )
    variance = _combine_variances(posterior_variance, jackknife_variance, uncertainty_ratio)
    if not output.transform.is_linear:
        variance += _LONG_TAIL_FACTOR * noise_fraction * jackknife_variance
    variance *= 1 + (_FEW_RUN_COUNT / len(residuals)) ** 2
    tail_variance = _compute_tail_variance(integrand, at_probes.slopes)
    variance += min(tail_variance, _MAX_TAIL_RATIO * jackknife_variance)
    variance += _compute_extrapolation_variance(integrand, function)
    unexplained_variance = probes.nodes.squared_weights @ at_probes.variances
    variance += unexplained_variance + quadrature.compute_sampling_variance(node_values)
    shift = _compute_shift_to_coreset(runs, run_values, value, float(variance))
    value += shift
    variance = max(variance, shift**2)
    # Satterthwaite's rule: a variance that a few runs dominate is itself uncertain.
    relative_influences = influences / np.sqrt(jackknife_variance)
    degrees_of_freedom = min(
        4 + 2 / max(np.sum(relative_influences**4), 1e-9), max(len(relative_influences) - 2, 1)
    )

    explained_variance = nodes.squared_weights @ (node_values - value) ** 2
    unexplained_variance += runs.squared_weights @ (run_values - value) ** 2
    sample_variance = explained_variance * quadrature.compute_inflation(model, node_values)
    sample_variance += unexplained_variance * model.population.typical_inflation
    return Expectation(
        value=value,
        variance=float(variance),
        sample_variance=float(sample_variance),
        degrees_of_freedom=degrees_of_freedom,
        skewness=np.interp(noise_fraction, (0, 1), _SKEWNESS_FACTORS)
        * np.sum(relative_influences**3),
    )


def compute_normal_moments(
    function: Function, means: Float[np.ndarray, " n"], sds: Float[np.ndarray, " n"]
) -> NormalMoments:
    """By Gauss-Hermite quadrature."""
    sds = np.maximum(sds, 1e-12)
    values = function(means + sds * _NORMAL_POINTS[:, None])
    expected = _NORMAL_WEIGHTS @ values
    deviations = values - expected
    slopes = (_NORMAL_WEIGHTS * _NORMAL_POINTS) @ deviations / sds
    return NormalMoments(expected, _NORMAL_WEIGHTS @ deviations**2, slopes)


def _compute_shift_to_coreset(
    runs: Runs, run_values: Float[np.ndarray, " m"], value: float, variance: float
) -> float:
    """What to add to a mean, to average it with the coreset's own by their inverse variances.

    That matters only for a surrogate that extrapolates from a few unusual runs.
    """
    if runs.quadrature_weights is None:
        return 0.0
    coreset_mean = (runs.weights + runs.quadrature_weights) @ run_values
    coreset_variance = _CORESET_VARIANCE_RATIO * run_values.var() / len(run_values)
    return float((coreset_mean - value) * variance / (variance + coreset_variance + 1e-300))


def _combine_variances(posterior: float, jackknife: float, uncertainty_ratio: float) -> float:
    """The geometric mean of two estimates of a mean's variance, each of which can be far too large.

    The posterior variance is too large at a jump, which the kernel cannot describe. The jackknife's
    is too large for a balanced design, whose errors cancel.

    Args:
        uncertainty_ratio: The surrogate's variance at the draws, over that at runs left out. Below
            1, the residuals overstate its errors. Above 1, some draws are far from all runs, and
            only the posterior variance accounts for those.
    """
    jackknife *= min(uncertainty_ratio, 1)
    combined = np.sqrt(jackknife * (posterior + _MIN_POSTERIOR_FRACTION * jackknife))
    return max(combined, posterior * (1 - 1 / uncertainty_ratio))


def _compute_tail_variance(integrand: Integrand, slopes: Float[np.ndarray, " p"]) -> float:
    """For the draws that are predicted to be more extreme than any run.

    Their errors share a sign, and a function that grows quickly has its largest errors there.
    """
    probes = integrand.probes
    latent = integrand.output.latent
    predictions = integrand.predictions[probes.positions]
    variance = 0.0
    for sign in (-1, 1):
        extreme_runs = np.argsort(sign * latent)[-_EXTREME_RUN_COUNT:]
        squared_amplitude = np.mean(integrand.calibration.residuals[extreme_runs] ** 2)
        is_beyond = sign * predictions > np.max(sign * latent)
        variance += (
            squared_amplitude * ((probes.nodes.weights * slopes * probes.sds) @ is_beyond) ** 2
        )
    return variance


def _compute_extrapolation_variance(integrand: Integrand, function: Function) -> float:
    """For the part of the mean that rests on the shape of the output beyond the runs' values."""
    output = integrand.output
    predictions = integrand.predictions
    factor = output.extrapolation_error
    variance = 0.0
    for sign in (-1, 1):
        limit = sign * np.max(sign * output.latent, keepdims=True)
        is_beyond = sign * predictions > sign * limit
        weights = integrand.quadrature.nodes.weights[is_beyond]
        values = function(output.compute_values(predictions[is_beyond]))
        excess = weights @ (values - function(output.compute_values(limit)))
        # `compute_values` stops following an exponential, which may have been right to continue.
        further_values = function(output.compute_values(predictions[is_beyond], range_multiple=2))
        variance += (factor * excess) ** 2 + (weights @ (further_values - values)) ** 2
    return float(variance)


def _select_probes(
    group: OutputGroup,
    nodes: Nodes,
    rows: Float[np.ndarray, "nodes d"],
    predictions: Float[np.ndarray, " nodes"],
) -> Probes:
    subset = select_nodes(nodes.weights.clip(min=0), _PROBE_COUNT, [predictions])
    embedding = group.surrogate.embed_rows(rows[subset.indices])
    covariance = group.surrogate.compute_covariance(embedding, embedding)
    np.fill_diagonal(covariance, 0)
    sds = group.surrogate.compute_sds(embedding)
    return Probes(subset.indices, nodes.take_subset(subset), sds, covariance)
