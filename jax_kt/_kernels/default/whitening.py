"""Whiten standardised draws, in time linear in their dimension."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ..._backend.arrays import AnyArray, get_array_namespace, matmul
from ..._backend.factorisation import compute_eigh, compute_orthogonal_basis

# The most principal components that are scaled one by one. The others share one scale.
_MAX_COMPONENT_COUNT = 128
# Variances below this fraction of the largest are taken for rounding, and are not whitened.
_ROUNDING_VARIANCE = 2e-6


class Remainder(NamedTuple):
    """What the leading principal components leave of a draw."""

    gain: Float[AnyArray, ""]
    axes: Float[AnyArray, "r d"]
    """The orthonormal axes of those components."""


class Whitening(NamedTuple):
    matrix: Float[AnyArray, "r d"]
    """Maps to the leading principal components, scaled, in ascending order of variance."""
    remainder: Remainder | None
    """None if those components are all there are."""

    @property
    def output_dimension(self) -> int:
        return len(self.matrix) + (0 if self.remainder is None else self.matrix.shape[1])

    def whiten_values(self, standardised: Float[AnyArray, "d n"]) -> Float[AnyArray, "k n"]:
        dtype = standardised.dtype
        components = matmul(self.matrix.astype(dtype), standardised)
        if self.remainder is None:
            return components
        remainder = _subtract_projection(standardised, self.remainder.axes.astype(dtype))
        xp = get_array_namespace(components)
        return xp.vstack([components, self.remainder.gain.astype(dtype) * remainder])


def fit_whitening(standardised: Float[AnyArray, "d m"], *, distinct_count: int) -> Whitening:
    """From a pilot that holds `distinct_count` different draws."""
    dimension, row_length = standardised.shape
    if dimension <= _MAX_COMPONENT_COUNT:
        variances, axes = compute_eigh(matmul(standardised, standardised.T) / row_length)
        gains = _compute_gains(variances, variances[-1], dimension / distinct_count)
        return Whitening(gains[:, None] * axes.T, None)

    # Variances are measured on other draws than those that gave the axes, which would inflate them.
    basis = _find_leading_subspace(standardised[:, : row_length // 2])
    held_out = standardised[:, row_length // 2 :]
    components = matmul(basis, held_out)
    variances, rotation = compute_eigh(matmul(components, components.T) / held_out.shape[1])
    remainder = _subtract_projection(held_out, basis)
    remainder_variance = (remainder * remainder).mean() * dimension / (dimension - len(basis))
    gains = _compute_gains(variances, variances[-1], 2 * len(basis) / distinct_count)
    # No leading component is stretched more than the remainder, whose variance should be lower.
    gain = _compute_gains(remainder_variance, variances[-1], 0)
    xp = get_array_namespace(gains)
    gains = xp.where(variances < remainder_variance, gain, gains)
    return Whitening(gains[:, None] * matmul(rotation.T, basis), Remainder(gain, basis))


def _compute_gains(
    variances: Float[AnyArray, "..."], max_variance: Float[AnyArray, ""], aspect_ratio: float
) -> Float[AnyArray, "..."]:
    """1 / sqrt(variance), falling to 0 for variances that are rounding or sampling error.

    `aspect_ratio` is the number of variances for each draw.
    """
    xp = get_array_namespace(variances)
    floor = _ROUNDING_VARIANCE * max_variance + min(aspect_ratio, 1) ** 3 + 1e-12
    variances = xp.maximum(variances, 0)
    return xp.sqrt(variances) * variances / (variances**2 + floor**2)


def _find_leading_subspace(standardised: Float[AnyArray, "d m"]) -> Float[AnyArray, "r d"]:
    """Orthonormal rows near the leading principal axes, by randomised subspace iteration."""
    shape = len(standardised), _MAX_COMPONENT_COUNT
    basis = np.random.default_rng(0).standard_normal(shape).astype(standardised.dtype)
    for _ in range(2):
        product = matmul(standardised, matmul(standardised.T, basis))
        basis = compute_orthogonal_basis(product, mode="reduced")
    return basis.T


def _subtract_projection(
    values: Float[AnyArray, "d n"], axes: Float[AnyArray, "r d"]
) -> Float[AnyArray, "d n"]:
    return values - matmul(axes.T, matmul(axes, values))
