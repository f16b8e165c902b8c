"""Find the most probable hyperparameters of a kernel, by damped Newton steps.

The curvature is the average information of Gilmour, Thompson and Cullis (1995), which costs
little more than the gradient. The parameters are the log linear, additive and noise variances,
the log scales and the directions, in that order.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._statistics.gaussian_process import LOG_BANDWIDTH_PRIOR_SD, compute_negative_log_likelihood
from .kernel import (
    DIRECTION_PRIOR_NORM,
    Inputs,
    SurrogateKernel,
    compute_amplitudes,
    compute_left_out_error,
    compute_precision,
    factorise_gram,
    sum_differences,
)

MIN_NOISE_VARIANCE = 1e-10
MAX_NOISE_VARIANCE = 1e3
_VARIANCE_COUNT = 3
_INITIAL_DAMPING = 1.0
_MIN_DAMPING = 0.05
_DAMPING_FACTOR = 4
# The search ends when a step would lower the loss by less than this.
_LOSS_TOLERANCE = 0.15


class Evaluation(NamedTuple):
    """A kernel's loss on the runs, with the arrays that its derivatives reuse.

    Attributes:
        loss: The negative log posterior density of the hyperparameters. The outputs' log
            likelihoods are averaged, as they may all carry the same information.
        derivatives: Those of the Matern term, as in `MaternValues`.
        factor: The Cholesky factor of the Gram matrix.
    """

    kernel: SurrogateKernel
    loss: float
    derivatives: Float[np.ndarray, "m m"]
    features: Float[np.ndarray, "m features"]
    factor: Float[np.ndarray, "m m"]


class LossDerivatives(NamedTuple):
    """`left_out_error` is that of `compute_left_out_error`, which needs the same precision."""

    gradient: Float[np.ndarray, " parameters"]
    curvature: Float[np.ndarray, "parameters parameters"]
    left_out_error: float


def minimise_loss(
    start: SurrogateKernel,
    inputs: Inputs,
    latent: Float[np.ndarray, "m k"],
    max_steps: int,
    sufficient_error: float = 0.0,
) -> Evaluation:
    """The most probable kernel that has the structure of `start`, by Levenberg and Marquardt.

    The search ends early if the leave-one-out error falls below `sufficient_error`.
    """
    lower, upper = _list_bounds(start)
    current = evaluate_loss(start, inputs, latent)
    derivatives = None
    damping = _INITIAL_DAMPING
    for _ in range(max_steps):
        derivatives = derivatives or differentiate_loss(current, inputs, latent)
        gradient, curvature, left_out_error = derivatives
        if left_out_error < sufficient_error:
            break
        parameters = pack_parameters(current.kernel)
        is_free = np.where(gradient > 0, parameters > lower + 1e-9, parameters < upper - 1e-9)
        # The second term keeps the system regular where a nearly exact fit has a huge curvature.
        ridge = damping / _list_step_sizes(current.kernel) ** 2 + 1e-12 * abs(curvature.diagonal())
        damped = curvature + np.diag(ridge)
        step = np.zeros_like(parameters)
        step[is_free] = -np.linalg.solve(damped[np.ix_(is_free, is_free)], gradient[is_free])
        predicted_decrease = -step @ (gradient + curvature @ step / 2)
        if predicted_decrease < _LOSS_TOLERANCE:
            break

        kernel = unpack_parameters((parameters + step).clip(lower, upper), start)
        trial = evaluate_loss(_orthogonalise_directions(kernel), inputs, latent)
        agreement = (current.loss - trial.loss) / predicted_decrease
        if agreement > 0.5:
            damping = max(damping / _DAMPING_FACTOR, _MIN_DAMPING)
        elif agreement < 0.2:
            damping *= _DAMPING_FACTOR
        if agreement > 0:
            current = trial
            derivatives = None
    return current


def evaluate_loss(
    kernel: SurrogateKernel, inputs: Inputs, latent: Float[np.ndarray, "m k"]
) -> Evaluation:
    gram, derivatives = kernel.compute_matern(inputs.points, inputs.points)
    features = kernel.compute_features(inputs)
    gram += features @ features.T
    factor = factorise_gram(gram, kernel.noise_variance)
    parameters = pack_parameters(kernel)
    loss = compute_negative_log_likelihood(factor, latent).mean()
    loss += parameters @ _build_prior_precision(kernel) @ parameters / 2
    return Evaluation(kernel, float(loss), derivatives, features, factor)


def differentiate_loss(
    evaluation: Evaluation, inputs: Inputs, latent: Float[np.ndarray, "m k"]
) -> LossDerivatives:
    kernel, _, derivatives, features, factor = evaluation
    run_count, output_count = latent.shape
    precision = compute_precision(factor)
    # The shift changes nothing, except that a constant output has no rounding errors.
    latent = latent - latent[0]
    coefficients = precision @ latent
    left_out_error = compute_left_out_error(precision, coefficients)
    coefficients /= compute_amplitudes(coefficients, latent)

    # For each scale and direction, the Matern term's derivative at [i, j] is
    # -derivatives[i, j] * (left[i] - left[j]) * (right[i] - right[j]).
    points = inputs.points
    scaled = points * kernel.scales
    left = np.hstack([scaled, np.tile(points @ kernel.directions, points.shape[1])])
    right = np.hstack([scaled, np.repeat(points, kernel.directions.shape[1], axis=1)])
    moments = np.hstack([left, right, left * right])

    # The gradient is half of trace(precision dK) - coefficients dK coefficients.
    traces = _collect_terms(
        kernel,
        by_feature=np.einsum("ij,ij->j", precision @ features, features),
        by_noise=kernel.noise_variance * np.trace(precision)[None],
        by_matern=2 * np.sum(left * sum_differences(precision * derivatives, right, right), axis=0),
    )
    curvature = _build_prior_precision(kernel)
    gradient = traces / 2 + curvature @ pack_parameters(kernel)
    for column in coefficients.T:
        sums = derivatives @ (column[:, None] * moments)
        left_sums, right_sums, product_sums = sums.reshape(run_count, 3, -1).swapaxes(0, 1)
        right_differences = right_sums - (derivatives @ column)[:, None] * right
        products = _collect_terms(
            kernel,
            by_feature=features * (column @ features),
            by_noise=kernel.noise_variance * column[:, None],
            by_matern=left * right_differences + right * left_sums - product_sums,
        )
        quadratic_forms = column @ products
        gradient -= quadratic_forms / (2 * output_count)
        # The second term allows for the amplitude, which follows the other parameters.
        information = products.T @ (precision @ products)
        information -= np.outer(quadratic_forms, quadratic_forms / (run_count - 1))
        curvature += information / (2 * output_count)

    # The average information omits the Gram matrix's second derivatives. Without them, steps
    # overshoot where a term is small. Half of their absolute values is added.
    curvature += np.diag(abs(gradient) / 2 * _list_by_parameter(kernel, [1, 1, 1], 4, 0))
    if kernel.directions.size:
        by_gram = precision - coefficients @ coefficients.T / output_count
        by_metric = points.T @ sum_differences(by_gram * derivatives, points, points)
        eigenvalues, axes = np.linalg.eigh(by_metric)
        block = np.kron(axes * abs(eigenvalues / 2) @ axes.T, np.eye(kernel.directions.shape[1]))
        curvature[-len(block) :, -len(block) :] += block
    return LossDerivatives(gradient, curvature, left_out_error)


def pack_parameters(kernel: SurrogateKernel) -> Float[np.ndarray, " parameters"]:
    variances = [kernel.linear_variance, kernel.additive_variance, kernel.noise_variance]
    return np.concatenate([np.log(variances), np.log(kernel.scales), kernel.directions.ravel()])


def unpack_parameters(
    parameters: Float[np.ndarray, " parameters"], template: SurrogateKernel
) -> SurrogateKernel:
    directions_start = _VARIANCE_COUNT + len(template.scales)
    linear_variance, additive_variance, noise_variance = np.exp(parameters[:_VARIANCE_COUNT])
    return template._replace(
        linear_variance=linear_variance,
        additive_variance=additive_variance,
        noise_variance=noise_variance,
        scales=np.exp(parameters[_VARIANCE_COUNT:directions_start]),
        directions=parameters[directions_start:].reshape(template.directions.shape),
    )


def _orthogonalise_directions(kernel: SurrogateKernel) -> SurrogateKernel:
    """The same kernel. A direction that adds little is now short, and so takes short steps."""
    axes, norms, _ = np.linalg.svd(kernel.directions, full_matrices=False)
    return kernel._replace(directions=axes * norms)


def _collect_terms(
    kernel: SurrogateKernel,
    by_feature: Float[np.ndarray, "*m features"],
    by_noise: Float[np.ndarray, "*m 1"],
    by_matern: Float[np.ndarray, "*m matern_parameters"],
) -> Float[np.ndarray, "*m parameters"]:
    """Sum the Gram matrix's derivatives by parameter. `by_feature` is by each log variance."""
    dimension = len(kernel.directions)
    by_linear = by_feature[..., :dimension].sum(axis=-1, keepdims=True)
    by_hinge = by_feature[..., dimension:].reshape(*by_feature.shape[:-1], -1, dimension).sum(-2)
    by_additive = by_hinge.sum(axis=-1, keepdims=True)
    by_scale = by_matern[..., :dimension] + 2 * by_hinge
    if len(kernel.scales) == 1:
        by_scale = by_scale.sum(axis=-1, keepdims=True)
    by_direction = by_matern[..., dimension:]
    return np.concatenate([by_linear, by_additive, by_noise, by_scale, by_direction], axis=-1)


def _build_prior_precision(kernel: SurrogateKernel) -> Float[np.ndarray, "parameters parameters"]:
    """The variances, and a factor common to all scales, have flat priors."""
    scale_count = len(kernel.scales)
    scales = slice(_VARIANCE_COUNT, _VARIANCE_COUNT + scale_count)
    diagonal = _list_by_parameter(
        kernel,
        variances=[0, 0, 0],
        scale=LOG_BANDWIDTH_PRIOR_SD**-2,
        direction=len(kernel.directions) / DIRECTION_PRIOR_NORM**2,
    )
    precision = np.diag(diagonal)
    precision[scales, scales] -= LOG_BANDWIDTH_PRIOR_SD**-2 / scale_count
    return precision


def _list_bounds(kernel: SurrogateKernel) -> Float[np.ndarray, "2 parameters"]:
    min_variances = [-20, -20, np.log(MIN_NOISE_VARIANCE)]
    max_variances = [5, 8, np.log(MAX_NOISE_VARIANCE)]
    lower = _list_by_parameter(kernel, min_variances, scale=-10, direction=-10)
    upper = _list_by_parameter(kernel, max_variances, scale=2.5, direction=10)
    return np.array([lower, upper])


def _list_step_sizes(kernel: SurrogateKernel) -> Float[np.ndarray, " parameters"]:
    """The change in each parameter over which the curvature is roughly constant."""
    norms = np.sqrt(np.sum(kernel.directions**2, axis=0) + np.mean(kernel.scales**2))
    sizes = _list_by_parameter(kernel, [1, 1, 1], scale=0.4, direction=0)
    sizes[len(sizes) - kernel.directions.size :] = np.tile(0.15 * norms, len(kernel.directions))
    return sizes


def _list_by_parameter(
    kernel: SurrogateKernel, variances: list[float], scale: float, direction: float
) -> Float[np.ndarray, " parameters"]:
    counts = [1] * _VARIANCE_COUNT + [len(kernel.scales), kernel.directions.size]
    return np.repeat(np.array([*variances, scale, direction], float), counts)
