"""The surrogate's kernel, and the derivatives that tuning needs.

It is evaluated in NumPy, because interpolation needs float64, and because JAX would compile
again for each number of runs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float

from .._backend.factorisation import compute_cholesky
from .._statistics.gaussian_process import LOG_BANDWIDTH_PRIOR_SD

# The prior's typical norm of a direction. Long directions vary quickly, and so could fit noise.
DIRECTION_PRIOR_NORM = 0.5
# The additive term has one smoothed hinge function for each knot and coordinate.
# The last is so wide that it is a parabola over most draws, which continues curvature into tails.
_KNOTS = np.array([-2.0, -1.0, 0.0, 1.0, 2.0, 0.0])
_HINGE_WIDTHS = np.array([0.5, 0.5, 0.5, 0.5, 0.5, 6.0])
# The relative prior sd of each hinge's coefficient.
_HINGE_SDS = np.array([1.0, 1.0, 1.0, 1.0, 1.0, 24.0])
# For each order, the Matern kernel over exp(-r) is a polynomial in r with these coefficients.
_MATERN_COEFFICIENTS = (
    (1,),
    (1, 1),
    (1 / 3, 1, 1),
    (1 / 15, 2 / 5, 1, 1),
    (1 / 105, 2 / 21, 3 / 7, 1, 1),
)
# Fractions of the Gram matrix's diagonal that are added to it, until it can be factorised.
_JITTERS = (1e-12, 1e-9, 1e-6)
# The number of kernel values that are computed at a time. They fit in a core's cache.
_TILE_SIZE = 2**15


class Inputs(NamedTuple):
    """Points, with the basis functions of the linear and then the additive term at them."""

    points: Float[np.ndarray, "n d"]
    basis: Float[np.ndarray, "n features"]


class MaternValues(NamedTuple):
    """Kernel values, and their derivatives with respect to minus half the squared distance."""

    values: Float[np.ndarray, "n m"]
    derivatives: Float[np.ndarray, "n m"]


class SurrogateKernel(NamedTuple):
    """The sum of a Matern kernel, a linear kernel, an additive spline kernel and noise.

    The variances are relative to that of the Matern term.

    Attributes:
        scales: Inverse bandwidths: one that all coordinates share, or one for each.
        directions: Each gives the Matern term one more input. Its norm is an inverse bandwidth.
        order: The Matern smoothness minus 1/2. An order of 1 suits kinks.
    """

    scales: Float[np.ndarray, " 1_or_d"]
    directions: Float[np.ndarray, "d r"]
    linear_variance: float
    additive_variance: float
    noise_variance: float
    order: int = 1

    def scale_points(self, points: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d_plus_r"]:
        """The inputs of the Matern term."""
        return np.concatenate([points * self.scales, points @ self.directions], axis=1)

    def compute_features(self, inputs: Inputs) -> Float[np.ndarray, "n features"]:
        """The linear and additive terms are the inner products of these."""
        return inputs.basis * self._compute_basis_sds()

    def compute_matern(
        self, left: Float[np.ndarray, "n d"], right: Float[np.ndarray, "m d"]
    ) -> MaternValues:
        values = np.empty((len(left), len(right)))
        derivatives = np.empty_like(values)
        for tile, distances, decay in self._iterate_tiles(left, right):
            np.multiply(_evaluate_polynomial(distances, self.order), decay, out=values[tile])
            # The derivative is a multiple of the kernel of the order below.
            decay *= 1 / (2 * self.order - 1)
            np.multiply(
                _evaluate_polynomial(distances, self.order - 1), decay, out=derivatives[tile]
            )
        return MaternValues(values, derivatives)

    def compute_gram(self, left: Inputs, right: Inputs) -> Float[np.ndarray, "n m"]:
        """All terms but the noise."""
        gram = self.compute_matern(left.points, right.points).values
        gram += self.compute_features(left) @ self.compute_features(right).T
        return gram

    def multiply_gram(
        self, inputs: Inputs, centres: Inputs, coefficients: Float[np.ndarray, "m k"]
    ) -> Float[np.ndarray, "n k"]:
        """`compute_gram` times `coefficients`, without holding the Gram matrix."""
        products = inputs.basis @ self._compute_basis_coefficients(centres, coefficients)
        for tile, distances, decay in self._iterate_tiles(inputs.points, centres.points):
            decay *= _evaluate_polynomial(distances, self.order)
            products[tile] += decay @ coefficients
        return products

    def compute_gradients(
        self,
        points: Float[np.ndarray, "n d"],
        centres: Inputs,
        coefficients: Float[np.ndarray, "m k"],
    ) -> Float[np.ndarray, "k n d"]:
        """The gradient of each column of `multiply_gram` with respect to each point."""
        row_count, dimension = points.shape
        derivatives = self.compute_matern(points, centres.points).derivatives
        scaling = self.scale_points(np.eye(dimension))
        offsets = _subtract_knots(points)
        hinge_slopes = offsets / np.hypot(offsets, np.repeat(_HINGE_WIDTHS, dimension))
        basis_slopes = np.hstack([np.ones_like(points), hinge_slopes])
        basis_coefficients = self._compute_basis_coefficients(centres, coefficients)
        gradients = []
        for column, basis_column in zip(coefficients.T, basis_coefficients.T, strict=True):
            differences = sum_differences(derivatives * column, points, centres.points)
            by_basis = (basis_slopes * basis_column).reshape(row_count, -1, dimension)
            gradients.append(differences @ scaling @ scaling.T + by_basis.sum(axis=1))
        return np.array(gradients)

    def compute_tangents(
        self,
        inputs: Inputs,
        centres: Inputs,
        derivatives: Float[np.ndarray, "n m"],
        coefficients: Float[np.ndarray, "m k"],
    ) -> Float[np.ndarray, "n tangents"]:
        """How a fit changes with each scale and direction, for a step of one prior sd.

        The fit is `multiply_gram`, and `derivatives` are from `compute_matern`. The k outputs are
        averaged: the tangents of each are divided by the square root of k.
        """
        row_count, dimension = inputs.points.shape
        hinges = inputs.basis[:, dimension:]
        hinge_coefficients = self._compute_basis_coefficients(centres, coefficients)[dimension:]
        scaled_points = self.scale_points(inputs.points)
        scaled_centres = self.scale_points(centres.points)
        tangents = []
        for column, hinge_column in zip(coefficients.T, hinge_coefficients.T, strict=True):
            gradients = derivatives @ (column[:, None] * scaled_centres)
            gradients -= (derivatives @ column)[:, None] * scaled_points
            hinge_terms = (hinges * hinge_column).reshape(row_count, len(_KNOTS), dimension)
            by_scale = (gradients * scaled_points)[:, :dimension] + hinge_terms.sum(axis=1)
            if len(self.scales) == 1:
                by_scale = by_scale.sum(axis=1, keepdims=True)
            by_direction = gradients[:, dimension:, None] * inputs.points[:, None]
            by_direction = by_direction.reshape(row_count, self.directions.size)
            tangents.append(LOG_BANDWIDTH_PRIOR_SD * by_scale)
            tangents.append(DIRECTION_PRIOR_NORM / np.sqrt(dimension) * by_direction)
        return np.concatenate(tangents, axis=1) / np.sqrt(coefficients.shape[1])

    def _compute_basis_sds(self) -> Float[np.ndarray, " features"]:
        """The prior sd of each basis function's coefficient."""
        sds = np.empty((1 + len(_KNOTS), len(self.directions)))
        sds[0] = np.sqrt(self.linear_variance)
        sds[1:] = np.sqrt(self.additive_variance) * np.outer(_HINGE_SDS, self.scales)
        return sds.ravel()

    def _compute_basis_coefficients(
        self, centres: Inputs, coefficients: Float[np.ndarray, "m k"]
    ) -> Float[np.ndarray, "features k"]:
        return self._compute_basis_sds()[:, None] ** 2 * (centres.basis.T @ coefficients)

    def _iterate_tiles(
        self, left: Float[np.ndarray, "n d"], right: Float[np.ndarray, "m d"]
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Some rows of `left`, their scaled distances r from `right`, and exp(-r).

        These arrays are the bulk of all work, so they are updated in place.
        """
        left = self.scale_points(left)
        right = self.scale_points(right)
        left_norms = np.einsum("ij,ij->i", left, left)[:, None]
        right_norms = np.einsum("ij,ij->i", right, right)[:, None]
        # The product of these two is the squared distance.
        left = np.concatenate([left, left_norms, np.ones_like(left_norms)], axis=1)
        right = np.concatenate([-2 * right, np.ones_like(right_norms), right_norms], axis=1)
        step = max(_TILE_SIZE // max(len(right), 1), 64)
        for start in range(0, len(left), step):
            tile = slice(start, start + step)
            distances = left[tile] @ right.T
            np.sqrt(np.abs(distances, out=distances), out=distances)
            decay = np.negative(distances)
            yield tile, distances, np.exp(decay, out=decay)


def make_inputs(points: Float[np.ndarray, "n d"]) -> Inputs:
    hinges = _subtract_knots(points)
    hinges *= hinges
    hinges += np.repeat(_HINGE_WIDTHS**2, points.shape[1])
    np.sqrt(hinges, out=hinges)
    # Each hinge is 0 at the origin, which keeps the Gram matrix well conditioned.
    hinges -= np.repeat(np.hypot(_KNOTS, _HINGE_WIDTHS), points.shape[1])
    return Inputs(points, basis=np.concatenate([points, hinges], axis=1))


def make_isotropic_kernel(dimension: int) -> SurrogateKernel:
    """The kernel from which tuning starts."""
    return SurrogateKernel(
        scales=np.array([dimension**-0.5]),
        directions=np.zeros((dimension, 0)),
        linear_variance=0.3 / dimension,
        additive_variance=0.01,
        noise_variance=0.01,
    )


def factorise_gram(
    gram: Float[np.ndarray, "m m"], noise_variance: float
) -> Float[np.ndarray, "m m"]:
    """The lower Cholesky factor of `gram` with `noise_variance` added to its diagonal."""
    diagonal = gram.diagonal().copy()
    for jitter in _JITTERS:
        # Restoring the diagonal is cheaper than copying the matrix.
        np.fill_diagonal(gram, (1 + jitter) * diagonal + noise_variance)
        # The transpose is in LAPACK's column-major order.
        factor = compute_cholesky(gram.T)
        np.fill_diagonal(gram, diagonal)
        if np.isfinite(factor.diagonal()).all():
            return factor
    raise np.linalg.LinAlgError(
        f"The surrogate's Gram matrix of {len(gram)} runs is not positive definite, with "
        f"noise_variance={noise_variance:g} and a relative jitter of {_JITTERS[-1]:g}."
    )


def invert_factor(factor: Float[np.ndarray, "m m"]) -> Float[np.ndarray, "m m"]:
    """The inverse of a lower triangular matrix with a positive diagonal."""
    # The transpose is in LAPACK's column-major order.
    return scipy.linalg.lapack.dtrtri(factor.T, lower=False)[0].T  # pyright: ignore


def compute_precision(factor: Float[np.ndarray, "m m"]) -> Float[np.ndarray, "m m"]:
    """The inverse of the Gram matrix, with an unknown constant mean integrated out."""
    inverse_factor = invert_factor(factor)
    precision = inverse_factor.T @ inverse_factor
    row_sums = precision.sum(axis=1)
    precision -= np.outer(row_sums, row_sums / row_sums.sum())
    return precision


def compute_amplitudes(
    coefficients: Float[np.ndarray, "m k"], values: Float[np.ndarray, "m k"]
) -> Float[np.ndarray, " k"]:
    """Each output's most likely amplitude. `coefficients` is the precision times `values`."""
    return np.sqrt(np.maximum(np.sum(coefficients * values, axis=0) / (len(values) - 1), 1e-60))


def compute_left_out_error(
    precision: Float[np.ndarray, "m m"], coefficients: Float[np.ndarray, "m k"]
) -> float:
    """The root-mean-square leave-one-out residual, from the precision times the values."""
    return float(np.sqrt(np.mean((coefficients / precision.diagonal()[:, None]) ** 2)))


def sum_differences(
    weights: Float[np.ndarray, "n m"],
    left: Float[np.ndarray, "n d"],
    right: Float[np.ndarray, "m d"],
) -> Float[np.ndarray, "n d"]:
    """For each i, the sum over j of weights[i, j] * (right[j] - left[i])."""
    return weights @ right - weights.sum(axis=1, keepdims=True) * left


def _evaluate_polynomial(distances: np.ndarray, order: int) -> np.ndarray | float:
    """By Horner's rule. Unlike `np.polyval`, this allocates only one array."""
    polynomial, *coefficients = _MATERN_COEFFICIENTS[order]
    for coefficient in coefficients:
        polynomial *= distances
        polynomial += coefficient
    return polynomial


def _subtract_knots(points: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n knots_times_d"]:
    return np.tile(points, len(_KNOTS)) - np.repeat(_KNOTS, points.shape[1])
