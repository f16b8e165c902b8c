"""Choose the coordinates, kernel and output transforms that have the most evidence."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._statistics.gaussian_process import compute_negative_log_likelihood
from .coordinates import Coordinates
from .kernel import (
    DIRECTION_PRIOR_NORM,
    Inputs,
    SurrogateKernel,
    compute_amplitudes,
    compute_left_out_error,
    compute_precision,
    factorise_gram,
    make_inputs,
    make_isotropic_kernel,
    sum_differences,
)
from .likelihood import minimise_loss
from .transforms import Transform

_MAX_TUNED_OUTPUTS = 8
_MAX_DIRECTIONS = 4
# A direction that is this much shorter than the longest shows that no further one is needed.
_NEGLIGIBLE_NORM = 0.02
# An output that varies in three directions may gain nothing from two. So directions are added until
# the negative log evidence exceeds the least so far by this much.
_DIRECTION_MARGIN = 25
_MAX_STEPS = 20
# Tuning ends once the leave-one-out error is below this fraction of the tolerance.
_SUFFICIENT_FRACTION = 0.25
_HIGHER_ORDERS = (2, 4)
_FOLD_COUNT = 5
_LENGTHENING = 2.5
# A difference in log likelihood.
_STRONG_EVIDENCE = 5
_FOLD_STEPS = 10
_NOISE_VARIANCES = 10.0 ** np.array([-10, -8, -6, -4, -3, -2, -1, 0, 1, 3])
# Another transform is tuned too if its negative log likelihood is within this of the best.
_TRANSFORM_MARGIN = 10


class TunedModel(NamedTuple):
    """A kernel for some outputs, each with its own transform and noise variance."""

    coordinates: Coordinates
    kernel: SurrogateKernel
    transforms: list[Transform]
    noise_variances: Float[np.ndarray, " k"]


class _Candidate(NamedTuple):
    """A tuned kernel.

    Attributes:
        cost: Its negative log evidence, by Laplace's approximation.
        error: The root mean square of its leave-one-out residuals, for outputs with an sd of 1.
    """

    coordinates: Coordinates
    inputs: Inputs
    kernel: SurrogateKernel
    cost: float = np.inf
    error: float = np.inf


class _TransformedOutput(NamedTuple):
    """One output under each of its candidate transforms.

    Attributes:
        latent: The transformed values, standardised.
        costs: What must be added to the negative log likelihood of `latent` to compare them.
    """

    latent: Float[np.ndarray, "m transforms"]
    costs: Float[np.ndarray, " transforms"]


def tune_model(
    rows: Float[np.ndarray, "m d"],
    values: Float[np.ndarray, "m k"],
    all_coordinates: list[Coordinates],
    all_transforms: list[list[Transform]],
    tolerance: float,
) -> TunedModel:
    """Tune one kernel for the k outputs.

    Args:
        all_transforms: The candidates of each output.
        tolerance: No other structure or transform is tried once the leave-one-out error is below
            this fraction of the outputs' sd.
    """
    outputs = list(map(_transform_output, values.T, all_transforms))
    tuned_outputs = subsample_outputs(np.arange(len(outputs)))
    choices = _choose_initial_transforms(rows, [outputs[j] for j in tuned_outputs], all_coordinates)
    latent = np.stack(
        [outputs[j].latent[:, choice] for j, choice in zip(tuned_outputs, choices, strict=True)], 1
    )
    best = _search_kernels(rows, latent, all_coordinates, tolerance)

    if len(outputs) == 1:
        choice = choices[0]
        if best.error > tolerance:
            best, choice = _revise_transform(best, outputs[0], choice)
        best = _lengthen_bandwidths(best, outputs[0].latent[:, [choice]])
        noise_variances = np.array([best.kernel.noise_variance])
        return TunedModel(
            best.coordinates, best.kernel, [all_transforms[0][choice]], noise_variances
        )
    best = _lengthen_bandwidths(best, latent)
    transforms = []
    noise_indices = []
    costs = _compute_transform_costs(best.kernel, best.inputs, outputs)
    for candidates, output_costs in zip(all_transforms, costs, strict=True):
        noise_index, choice = np.unravel_index(output_costs.argmin(), output_costs.shape)
        transforms.append(candidates[choice])
        noise_indices.append(noise_index)
    return TunedModel(best.coordinates, best.kernel, transforms, _NOISE_VARIANCES[noise_indices])


def cross_validate_tuning(
    kernel: SurrogateKernel, inputs: Inputs, latent: Float[np.ndarray, "m k"]
) -> Float[np.ndarray, "m k"]:
    """Leave-one-out residuals, each under a kernel that was tuned without that run's fold."""
    tuned_latent = subsample_outputs(latent / latent.std(axis=0))
    # A smoother kernel to start from does not remember the values that it was tuned to.
    start = kernel._replace(
        directions=kernel.directions / max(np.linalg.norm(kernel.directions), 1),
        noise_variance=max(kernel.noise_variance, 1e-2),
    )
    residuals = np.empty_like(latent)
    for fold in range(_FOLD_COUNT):
        is_held_out = np.arange(len(latent)) % _FOLD_COUNT == fold
        fold_inputs = make_inputs(inputs.points[~is_held_out])
        tuned = minimise_loss(start, fold_inputs, tuned_latent[~is_held_out], _FOLD_STEPS).kernel
        factor = factorise_gram(tuned.compute_gram(inputs, inputs), tuned.noise_variance)
        precision = compute_precision(factor)
        fold_residuals = precision @ latent / precision.diagonal()[:, None]
        residuals[is_held_out] = fold_residuals[is_held_out]
    return residuals


def subsample_outputs(array: np.ndarray) -> np.ndarray:
    """Evenly spaced entries along the last axis, which represent a larger group of outputs."""
    return array[..., :: -(-array.shape[-1] // _MAX_TUNED_OUTPUTS)]


def _transform_output(
    values: Float[np.ndarray, " m"], transforms: list[Transform]
) -> _TransformedOutput:
    latent = np.stack([transform.compute_latent(values) for transform in transforms], axis=1)
    sds = np.maximum(latent.std(axis=0), 1e-100)
    log_derivatives = [transform.compute_log_derivative(values).mean() for transform in transforms]
    penalties = [transform.penalty for transform in transforms]
    costs = (len(values) - 1) * (np.log(sds) - log_derivatives) + penalties
    return _TransformedOutput((latent - latent.mean(axis=0)) / sds, costs)


def _compute_transform_costs(
    kernel: SurrogateKernel, inputs: Inputs, outputs: list[_TransformedOutput]
) -> list[Float[np.ndarray, "noise_variances transforms"]]:
    """For each output, the negative log likelihood of each noise variance and transform."""
    gram = kernel.compute_gram(inputs, inputs)
    latent = np.concatenate([output.latent for output in outputs], axis=1)
    factors = (factorise_gram(gram, noise_variance) for noise_variance in _NOISE_VARIANCES)
    costs = np.array([compute_negative_log_likelihood(factor, latent) for factor in factors])
    costs += np.concatenate([output.costs for output in outputs])
    return np.split(costs, np.cumsum([len(output.costs) for output in outputs])[:-1], axis=1)


def _choose_initial_transforms(
    rows: Float[np.ndarray, "m d"],
    outputs: list[_TransformedOutput],
    all_coordinates: list[Coordinates],
) -> list[int]:
    """The most likely transform of each output, under an untuned kernel with long bandwidths."""
    costs = []
    for coordinates in all_coordinates:
        inputs = make_inputs(coordinates.transform_rows(rows))
        kernel = make_isotropic_kernel(inputs.points.shape[1])
        kernel = kernel._replace(scales=kernel.scales / 3)
        costs.append(_compute_transform_costs(kernel, inputs, outputs))
    return [int(np.min(by_output, axis=(0, 1)).argmin()) for by_output in zip(*costs, strict=True)]


def _revise_transform(
    candidate: _Candidate, output: _TransformedOutput, choice: int
) -> tuple[_Candidate, int]:
    """Tune the kernel again for the next most likely transform, and for the identity."""
    costs = _compute_transform_costs(candidate.kernel, candidate.inputs, [output])[0].min(axis=0)
    plausible = np.flatnonzero(costs < costs[choice] + _TRANSFORM_MARGIN)
    alternatives = sorted(set(plausible.tolist()) - {choice}, key=lambda index: costs[index])
    candidates = {choice: candidate}
    for index in sorted({0, *alternatives[:1]} - {choice}):
        candidates[index] = _tune_kernel(candidate, output.latent[:, [index]])
    choice = min(candidates, key=lambda index: candidates[index].cost + output.costs[index])
    return candidates[choice], choice


def _search_kernels(
    rows: Float[np.ndarray, "m d"],
    latent: Float[np.ndarray, "m k"],
    all_coordinates: list[Coordinates],
    tolerance: float,
) -> _Candidate:
    """Compare one bandwidth, one for each coordinate, and a few directions; then the smoothness."""
    isotropic = []
    for coordinates in all_coordinates:
        inputs = make_inputs(coordinates.transform_rows(rows))
        kernel = make_isotropic_kernel(inputs.points.shape[1])
        isotropic.append(_tune_kernel(_Candidate(coordinates, inputs, kernel), latent))
    isotropic.sort(key=_get_cost)
    candidates = [isotropic[0], *_add_directions(isotropic[0], latent, tolerance)]

    by_column = [candidate for candidate in isotropic if not candidate.coordinates.is_whitened]
    dimension = rows.shape[1]
    if by_column and dimension > 1 and candidates[-1].error > tolerance:
        kernel = make_isotropic_kernel(dimension)
        kernel = kernel._replace(scales=np.repeat(kernel.scales, dimension))
        candidates.append(_tune_kernel(by_column[0]._replace(kernel=kernel), latent))

    return _raise_order(min(candidates, key=_get_cost), latent, tolerance)


def _raise_order(
    candidate: _Candidate, latent: Float[np.ndarray, "m k"], tolerance: float
) -> _Candidate:
    """Try smoother Matern terms, for as long as each has much more evidence than the last."""
    if candidate.error < _SUFFICIENT_FRACTION * tolerance:
        return candidate
    for order in _HIGHER_ORDERS:
        kernel = candidate.kernel
        kernel = kernel._replace(
            scales=2 * kernel.scales,
            directions=2 * kernel.directions,
            additive_variance=kernel.additive_variance / 4,
            order=order,
        )
        smoother = _tune_kernel(candidate._replace(kernel=kernel), latent, tolerance)
        if smoother.cost > candidate.cost - _STRONG_EVIDENCE or smoother.error < tolerance:
            return min(candidate, smoother, key=_get_cost)
        candidate = smoother
    return candidate


def _lengthen_bandwidths(candidate: _Candidate, latent: Float[np.ndarray, "m k"]) -> _Candidate:
    """Use longer bandwidths, unless the values are strong evidence against them.

    Between the runs both predict alike. Beyond them, a long bandwidth continues a trend, where
    a short one returns to the mean.
    """
    kernel = candidate.kernel
    # The Matern term's leading odd power of the distance shrinks by this factor.
    factor = _LENGTHENING ** (2 * kernel.order + 1)
    longer = kernel._replace(
        scales=kernel.scales / _LENGTHENING,
        directions=kernel.directions / _LENGTHENING,
        linear_variance=kernel.linear_variance / factor,
        additive_variance=kernel.additive_variance * _LENGTHENING**2 / factor,
        noise_variance=max(kernel.noise_variance / factor, _NOISE_VARIANCES[0]),
    )
    costs = []
    for each in (kernel, longer):
        gram = each.compute_gram(candidate.inputs, candidate.inputs)
        cholesky_factor = factorise_gram(gram, each.noise_variance)
        costs.append(compute_negative_log_likelihood(cholesky_factor, latent).mean())
    return (
        candidate._replace(kernel=longer) if costs[1] < costs[0] + _STRONG_EVIDENCE else candidate
    )


def _add_directions(
    candidate: _Candidate, latent: Float[np.ndarray, "m k"], tolerance: float
) -> list[_Candidate]:
    """Candidates with one direction more each, until the evidence is far below the best so far."""
    run_count, dimension = candidate.inputs.points.shape
    # With more unknowns than half the runs, directions could fit noise.
    max_count = min(_MAX_DIRECTIONS, dimension, run_count // (2 * dimension))
    initial = make_isotropic_kernel(dimension)
    candidates = []
    min_cost = candidate.cost
    for _ in range(max_count if dimension > 1 else 0):
        kernel = candidate.kernel
        # If the other terms dominate the Matern term, a new direction has no gradient.
        kernel = SurrogateKernel(
            scales=np.minimum(kernel.scales, initial.scales / 2),
            directions=np.c_[kernel.directions, _find_next_direction(candidate, latent)],
            linear_variance=min(kernel.linear_variance, initial.linear_variance),
            additive_variance=min(kernel.additive_variance, initial.additive_variance),
            noise_variance=np.clip(kernel.noise_variance, 1e-3, initial.noise_variance),
        )
        candidate = _tune_kernel(candidate._replace(kernel=kernel), latent, tolerance)
        candidates.append(candidate)
        min_cost = min(min_cost, candidate.cost)
        if candidate.cost > min_cost + _DIRECTION_MARGIN and len(candidates) > 1:
            break
        norms = np.linalg.norm(candidate.kernel.directions, axis=0)
        if candidate.error < tolerance or norms.min() < _NEGLIGIBLE_NORM * norms.max():
            break
    return candidates


def _find_next_direction(
    candidate: _Candidate, latent: Float[np.ndarray, "m k"]
) -> Float[np.ndarray, " d"]:
    """The leading eigenvector of the fit's gradient outer product, apart from known directions."""
    kernel = candidate.kernel
    inputs = candidate.inputs
    points = inputs.points
    factor = factorise_gram(kernel.compute_gram(inputs, inputs), kernel.noise_variance)
    derivatives = kernel.scales[0] ** 2 * kernel.compute_matern(points, points).derivatives
    gradients = np.concatenate([
        sum_differences(derivatives * column, points, points)
        + kernel.linear_variance * column @ points
        for column in (compute_precision(factor) @ latent).T
    ])  # fmt: skip
    known_basis = np.linalg.qr(kernel.directions)[0]
    gradients -= gradients @ known_basis @ known_basis.T
    return np.linalg.eigh(gradients.T @ gradients)[1][:, -1] * DIRECTION_PRIOR_NORM / 2


def _get_cost(candidate: _Candidate) -> float:
    return candidate.cost


def _tune_kernel(
    start: _Candidate, latent: Float[np.ndarray, "m k"], tolerance: float = 0.0
) -> _Candidate:
    inputs = start.inputs
    kernel, loss, derivatives, _, factor = minimise_loss(
        start.kernel, inputs, latent, _MAX_STEPS, _SUFFICIENT_FRACTION * tolerance
    )
    precision = compute_precision(factor)
    coefficients = precision @ latent
    error = compute_left_out_error(precision, coefficients)
    coefficients /= compute_amplitudes(coefficients, latent)
    tangents = kernel.compute_tangents(inputs, inputs, derivatives, coefficients)
    curvature = np.eye(tangents.shape[1]) + tangents.T @ precision @ tangents
    cost = loss + np.linalg.slogdet(curvature)[1] / 2
    return start._replace(kernel=kernel, cost=cost, error=error)
