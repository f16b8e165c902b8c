"""A Gaussian process that is conditioned on the runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._backend.factorisation import solve_cholesky
from .coordinates import Coordinates
from .kernel import (
    Inputs,
    SurrogateKernel,
    compute_amplitudes,
    factorise_gram,
    invert_factor,
    make_inputs,
)
from .threads import map_in_threads
from .tuning import cross_validate_tuning, subsample_outputs

# Conditioning takes cubic time. Further runs only calibrate and correct the surrogate.
MAX_CENTRES = 2048
# The number of values in the rows that are transformed at a time.
_BLOCK_SIZE = 2**14
_EMBEDDED_ROW_COUNT = 512
# Fewer rows do not repay the start of a thread pool.
_MIN_THREADED_ROW_COUNT = 2**17
# Tuning is cross-validated unless the mean absolute residual is below this fraction of the
# output's sd, or there are so many runs that tuning has seen only some of them.
_MAX_SMOOTH_ERROR = 0.015
_MAX_VALIDATED_RUNS = 400


class Embedding(NamedTuple):
    """What the posterior covariance needs to know of some rows.

    Attributes:
        tangents: How the fit changes with the tuned hyperparameters, which are uncertain too.
            Their inner products are the covariance that this adds.
        projections: The prior covariances with the centres, whitened.
    """

    inputs: Inputs
    tangents: Float[np.ndarray, "n tangents"]
    projections: Float[np.ndarray, "n centres"]


@dataclass(frozen=True)
class Surrogate:
    """The posterior of k latent outputs that share a kernel.

    Covariances are for an amplitude of 1. Each output's residuals supply its own amplitude.

    Attributes:
        constant_variance: The prior variance of the mean. It is large, so that the prior is flat.
        inverse_factor: The inverse Cholesky factor of the centres' prior covariance.
        tangent_projections: The centres' tangents, whitened by `inverse_factor`.
        tangent_factor: A square root of the hyperparameters' posterior covariance.
    """

    coordinates: Coordinates
    kernel: SurrogateKernel
    centres: Inputs
    coefficients: Float[np.ndarray, "centres k"]
    offsets: Float[np.ndarray, " k"]
    tangent_coefficients: Float[np.ndarray, "centres tuned_outputs"]
    tangent_projections: Float[np.ndarray, "centres tangents"]
    tangent_factor: Float[np.ndarray, "tangents tangents"]
    constant_variance: float
    inverse_factor: Float[np.ndarray, "centres centres"]

    def predict_means(
        self, rows: Float[np.ndarray, "n d"], outputs: slice | np.ndarray = slice(None)
    ) -> Float[np.ndarray, "n k"]:
        coefficients = self.coefficients[:, outputs]

        def predict_block(points: Float[np.ndarray, "block d"]) -> Float[np.ndarray, "block k"]:
            return self.kernel.multiply_gram(make_inputs(points), self.centres, coefficients)

        return self._map_points(predict_block, rows) + self.offsets[outputs]

    def predict_sds(self, rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        """The posterior standard deviations of new runs at `rows`, noise included."""
        blocks = np.array_split(rows, len(rows) // _EMBEDDED_ROW_COUNT + 1)
        return np.concatenate([self.compute_sds(self.embed_rows(block)) for block in blocks])

    def compute_radii(self, rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        """The distance of each row from the sample's centre, in the Matern term's metric."""
        return np.sqrt(
            self._map_points(lambda points: _sum_squares(self.kernel.scale_points(points)), rows)
        )

    def embed_rows(self, rows: Float[np.ndarray, "n d"]) -> Embedding:
        kernel = self.kernel
        inputs = make_inputs(self.coordinates.transform_rows(rows))
        covariance, derivatives = kernel.compute_matern(inputs.points, self.centres.points)
        covariance += kernel.compute_features(inputs) @ kernel.compute_features(self.centres).T
        covariance += self.constant_variance
        projections = covariance @ self.inverse_factor.T
        tangents = kernel.compute_tangents(
            inputs, self.centres, derivatives, self.tangent_coefficients
        )
        # A refit would absorb the part of a tangent that the centres predict.
        tangents -= projections @ self.tangent_projections
        return Embedding(inputs, tangents @ self.tangent_factor, projections)

    def compute_sds(self, embedding: Embedding) -> Float[np.ndarray, " n"]:
        """As `predict_sds`, for rows that are embedded already."""
        features = self.kernel.compute_features(embedding.inputs)
        prior_variances = 1 + self.constant_variance + _sum_squares(features)
        variances = prior_variances - _sum_squares(embedding.projections)
        variances = np.maximum(variances, 1e-13 * prior_variances)
        return np.sqrt(variances + _sum_squares(embedding.tangents) + self.kernel.noise_variance)

    def compute_covariance(self, left: Embedding, right: Embedding) -> Float[np.ndarray, "n m"]:
        """The posterior covariance, without the noise."""
        covariance = self.kernel.compute_gram(left.inputs, right.inputs)
        covariance += left.tangents @ right.tangents.T
        covariance += self.constant_variance
        covariance -= left.projections @ right.projections.T
        return covariance

    def _map_points(
        self, function: Callable[[np.ndarray], np.ndarray], rows: Float[np.ndarray, "n d"]
    ) -> Float[np.ndarray, "n *values"]:
        """`function` of blocks of `rows` in the kernel's coordinates. No rows give one block."""

        def map_block(block: Float[np.ndarray, "block d"]) -> np.ndarray:
            return function(self.coordinates.transform_rows(block))

        block_count = min(rows.size // _BLOCK_SIZE, len(rows) // _EMBEDDED_ROW_COUNT) + 1
        blocks = np.array_split(rows, block_count)
        if len(rows) < _MIN_THREADED_ROW_COUNT:
            return np.concatenate([map_block(block) for block in blocks])
        return np.concatenate(map_in_threads(map_block, blocks))


class Validation(NamedTuple):
    """The surrogate's predictions at the runs.

    Attributes:
        fitted: The posterior means.
        left_out: The mean at each run, had it been left out of both tuning and conditioning.
        left_out_sds: The standard deviations that go with those, for an amplitude of 1.
        amplitudes: Each output's most likely amplitude.
    """

    fitted: Float[np.ndarray, "m k"]
    left_out: Float[np.ndarray, "m k"]
    left_out_sds: Float[np.ndarray, " m"]
    amplitudes: Float[np.ndarray, " k"]


def fit_surrogate(
    coordinates: Coordinates,
    kernel: SurrogateKernel,
    rows: Float[np.ndarray, "m d"],
    latent: Float[np.ndarray, "m k"],
) -> tuple[Surrogate, Validation]:
    """Condition on the first `MAX_CENTRES` runs, and validate on all of them."""
    centres = make_inputs(coordinates.transform_rows(rows[:MAX_CENTRES]))
    origins = latent[:MAX_CENTRES].mean(axis=0)
    targets = latent[:MAX_CENTRES] - origins
    gram, derivatives = kernel.compute_matern(centres.points, centres.points)
    features = kernel.compute_features(centres)
    gram += features @ features.T
    constant_variance = 10 * float(np.median(gram.diagonal()) + kernel.noise_variance)
    gram += constant_variance
    factor = factorise_gram(gram, kernel.noise_variance)
    coefficients = solve_cholesky(factor, targets)
    inverse_factor = invert_factor(factor)

    # Plain leave-one-out residuals are optimistic, because tuning has seen every value. So the
    # hyperparameters count as further linear coefficients, with the tangents as their features.
    tangent_coefficients = subsample_outputs(
        coefficients / compute_amplitudes(coefficients, targets)
    )
    tangents = kernel.compute_tangents(centres, centres, derivatives, tangent_coefficients)
    tangent_projections = inverse_factor @ tangents
    tangent_precision = tangent_projections.T @ tangent_projections
    tangent_factor = invert_factor(factorise_gram(tangent_precision, 1.0)).T
    # The diagonal of the inverse of gram + tangents @ tangents.T, by Woodbury's identity.
    plain_precisions = _sum_squares(inverse_factor.T)
    reductions = _sum_squares(inverse_factor.T @ (tangent_projections @ tangent_factor))
    precisions = np.maximum(plain_precisions - reductions, 1e-9 * plain_precisions)
    residuals = coefficients / precisions[:, None]
    left_out = targets - _correct_for_overfitting(kernel, centres, targets, residuals)
    # The tangents extrapolate without bound, which a real refit would not.
    margins = targets.std(axis=0)
    left_out = left_out.clip(targets.min(axis=0) - margins, targets.max(axis=0) + margins)

    shrinkage = _compute_shrinkage(left_out, targets)
    coefficients = shrinkage * coefficients
    surrogate = Surrogate(
        coordinates=coordinates,
        kernel=kernel,
        centres=centres,
        coefficients=coefficients,
        offsets=origins + constant_variance * coefficients.sum(axis=0),
        tangent_coefficients=tangent_coefficients,
        tangent_projections=tangent_projections,
        tangent_factor=tangent_factor,
        constant_variance=constant_variance,
        inverse_factor=inverse_factor,
    )
    held_out = surrogate.predict_means(rows[MAX_CENTRES:])
    validation = Validation(
        fitted=np.concatenate([origins + gram @ coefficients, held_out]),
        left_out=np.concatenate([origins + shrinkage * left_out, held_out]),
        left_out_sds=np.concatenate([precisions**-0.5, surrogate.predict_sds(rows[MAX_CENTRES:])]),
        amplitudes=compute_amplitudes(coefficients, targets),
    )
    return surrogate, validation


def _correct_for_overfitting(
    kernel: SurrogateKernel,
    centres: Inputs,
    targets: Float[np.ndarray, "m k"],
    residuals: Float[np.ndarray, "m k"],
) -> Float[np.ndarray, "m k"]:
    """Replace `residuals` where cross-validation shows that the tangents understate them.

    That happens at a jump: tuning can turn a direction until it separates the runs exactly.
    """
    sds = targets.std(axis=0)
    errors = np.sqrt(np.mean(residuals**2, axis=0))
    is_rough = np.mean(abs(residuals), axis=0) > _MAX_SMOOTH_ERROR * sds
    if not (kernel.directions.size and is_rough.any() and len(targets) <= _MAX_VALIDATED_RUNS):
        return residuals
    fold_residuals = cross_validate_tuning(kernel, centres, targets)
    fold_errors = np.sqrt(np.mean(fold_residuals**2, axis=0))
    # A kernel that was tuned on fewer runs is less accurate, even without overfitting.
    is_overfitted = is_rough & (fold_errors > 1.3 * errors)
    return np.where(is_overfitted, 0.8 * fold_residuals + 0.2 * residuals, residuals)


def _compute_shrinkage(
    left_out: Float[np.ndarray, "m k"], targets: Float[np.ndarray, "m k"]
) -> Float[np.ndarray, " k"]:
    """A factor from 0 to 1 for each output's fit. It is 0 if the fit predicts nothing.

    It is the slope of the targets on their left-out predictions. Where those explain most of
    the variance, it moves to 1, so that the surrogate still interpolates.
    """
    products = np.sum(left_out * targets, axis=0)
    slopes = (products / np.maximum(np.sum(left_out**2, axis=0), 1e-300)).clip(0, 1)
    explained = slopes * products / np.maximum(np.sum(targets**2, axis=0), 1e-300)
    return slopes + (1 - slopes) * (2 * explained).clip(0, 1)


def _sum_squares(matrix: Float[np.ndarray, "n m"]) -> Float[np.ndarray, " n"]:
    return np.einsum("ij,ij->i", matrix, matrix)
