"""Stein kernels, whose mean under the target is zero, so that no sample of it is needed."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._validation import DeferredChecks
from .bandwidth import HasBandwidth
from .base import (
    AbstractTiledKernel,
    Columns,
    Exactness,
    Kernel,
    KernelLike,
    Rows,
    convert_to_kernel,
    convert_to_tiled_kernel,
)
from .pairwise import append_norms, compute_squared_distances, fold_coordinates
from .radial import IMQ, Radial

# Scores are clipped to this, in inverse bandwidths, so that sums stay finite.
_MAX_SCORE = 1e8


class Stein(AbstractTiledKernel):
    """The Langevin Stein kernel of `base`, on points that are a draw followed by its score.

    It is the sum over coordinates j of (s_j(x) + d/dx_j) (s_j(y) + d/dy_j) base(x, y).

    Args:
        base: A twice differentiable kernel or function. Radial kernels have a fast form.
        unitless: Whether each term is multiplied by its coordinate's squared bandwidth, so
            that the result does not depend on units.
        moving: For each coordinate, whether it has a term. A constant one has no density.
    """

    base: Kernel
    unitless: bool = eqx.field(static=True)
    moving: Bool[Any, " d"] | None = None

    def __init__(self, base: KernelLike, *, unitless: bool = False, moving: Any = None):
        base = convert_to_kernel(base)
        self.base = convert_to_tiled_kernel(base).fitted_gaussian or base
        self.unitless = unitless
        self.moving = moving
        if not convert_to_tiled_kernel(self.base).is_differentiable:
            raise ValueError(
                f"A Stein kernel needs a differentiable base, but base={type(base).__name__}(...) "
                "has a cusp. Use IMQ, Gaussian, or Matern with smoothness above 1."
            )
        if unitless and not isinstance(self.base, HasBandwidth):
            raise TypeError(
                f"unitless=True needs a base kernel with a bandwidth, got {type(base).__name__}."
            )

    def __call__(
        self, x: Float[Array, " draw_and_score"], y: Float[Array, " draw_and_score"]
    ) -> Float[Array, ""]:
        x, x_score = jnp.split(1.0 * jnp.asarray(x), 2)
        y, y_score = jnp.split(1.0 * jnp.asarray(y), 2)

        def apply_to_x(y: Array) -> Array:
            value, gradient = jax.value_and_grad(
                convert_to_tiled_kernel(self.base).evaluate_scalar
            )(x, y)
            return gradient + value * x_score

        terms = jnp.diagonal(jax.jacfwd(apply_to_x)(y)) + apply_to_x(y) * y_score
        terms *= self.get_mask(len(x), terms.dtype)
        if self.unitless:
            assert isinstance(self.base, HasBandwidth)
            terms *= self.base.bandwidth.astype(terms.dtype) ** 2
        return terms.sum()

    def get_mask(self, dimension: int, dtype: jnp.dtype) -> Float[Array, " d"]:
        return (
            jnp.ones(dimension, dtype) if self.moving is None else jnp.asarray(self.moving, dtype)
        )

    def check_parameters(self, dimension: int) -> DeferredChecks:
        if self.moving is not None and np.shape(self.moving) != (dimension,):
            raise ValueError(
                f"moving must have one entry for each of the {dimension} coordinates, but has "
                f"shape {np.shape(self.moving)}."
            )
        return convert_to_tiled_kernel(self.base).check_parameters(dimension)

    @property
    def supports_centring(self) -> bool:
        return self.base.shift_invariant

    def estimate_tile_error(self, rows: Rows) -> Float[Array, ""] | float:
        return self.base.estimate_tile_error(rows[0]) if isinstance(self.base, Radial) else 0.0

    def compute_features(self, points: Array) -> Rows:
        """The base kernel's features, and (c u, c t, c u . c t, 1).

        Here u = x / bandwidth, t = score x bandwidth, and c is each coordinate's factor.
        """
        if not isinstance(self.base, Radial):
            return points
        x, scores = jnp.split(1.0 * points, 2, axis=1)
        distance = self.base.compute_features(x)
        factors = self._get_factors(x.shape[1], x.dtype)[None]
        t = scores * self.base.bandwidth.astype(x.dtype).reshape(1, -1)
        u = factors * distance[:, :-2]
        t = factors * jnp.clip(t, -_MAX_SCORE, _MAX_SCORE)
        dots = jnp.sum(u * t, axis=1, keepdims=True)
        return distance, jnp.concatenate([u, t, dots, jnp.ones_like(dots)], axis=1)

    def compute_tile(self, rows: Rows, columns: Columns, exact: Exactness) -> Array:
        if not isinstance(self.base, Radial):
            return super().compute_tile(rows, columns, exact)
        row_points, left = rows
        column_points, right = columns
        d = len(column_points) - 2
        # With `moving`, the sum that gives the distance has terms that the curvature's lacks.
        is_isotropic = self.moving is None and (self.unitless or self.base.bandwidth.size == 1)
        u = left[:, :d]
        t = left[:, d:-2]
        v = right[:d]
        s = right[d:-2]

        @jax.checkpoint
        def compute_by_differences() -> tuple[Array, Array]:
            row_pairs = jnp.stack([u, t], axis=2)
            column_pairs = jnp.stack([v, s], axis=1)
            drift = fold_coordinates(
                lambda total, x, y: total + (x[0] - y[0]) * (y[1] - x[1]),
                0,
                row_pairs,
                column_pairs,
            )
            return drift, fold_coordinates(lambda total, x, y: total + x * y, 0, t, s)

        def compute_by_product() -> tuple[Array, Array]:
            swapped = jnp.concatenate([t, u, -left[:, -1:], -left[:, -2:-1]], axis=1)
            drift = jnp.matmul(swapped, right, precision="highest")
            return drift, jnp.matmul(t, s, precision="highest")

        drift, scores = (
            compute_by_differences()
            if exact is True
            else lax.cond(exact, compute_by_differences, compute_by_product)
        )
        squared = self.base.compute_squared_distances(row_points, column_points, exact)
        if is_isotropic:
            weighted = squared * self._get_factors(d, u.dtype)[0] ** 2
        else:
            weighted = compute_squared_distances(
                append_norms(u), append_norms(v.T).T, exact, has_cusp=False
            )
        return self._assemble_terms(d, squared, weighted, drift, scores)

    def compute_diagonal(self, rows: Rows) -> Float[Array, " n"]:
        if not isinstance(self.base, Radial):
            return super().compute_diagonal(rows)
        d = rows[0].shape[1] - 2
        zeros = jnp.zeros_like(rows[0][:, 0])
        return self._assemble_terms(
            d, zeros, zeros, zeros, jnp.square(rows[1][:, d:-2]).sum(axis=1)
        )

    def _get_factors(self, dimension: int, dtype: jnp.dtype) -> Float[Array, " d"]:
        assert isinstance(self.base, Radial)
        mask = self.get_mask(dimension, dtype)
        return mask if self.unitless else mask / self.base.bandwidth.astype(dtype)

    def _assemble_terms(
        self, dimension: int, squared: Array, weighted: Array, drift: Array, scores: Array
    ) -> Array:
        """The kernel from |u - v|^2, |c (u - v)|^2, c (u - v) . c (s - t) and c t . c s."""
        base = self.base
        ones = jnp.ones_like(squared)
        assert isinstance(base, Radial)
        (value, derivative), (_, curvature) = jax.jvp(
            lambda at: jax.jvp(base.profile, (at,), (ones,)), (squared,), (ones,)
        )
        trace = jnp.square(self._get_factors(dimension, squared.dtype)).sum()
        return value * scores + 2 * derivative * (drift - trace) - 4 * curvature * weighted


def convert_to_stein(kernel: Kernel) -> Stein:
    """The default kernel has cusps, so it lends its bandwidths to an IMQ."""
    if gaussian := convert_to_tiled_kernel(kernel).fitted_gaussian:
        return Stein(IMQ(gaussian.bandwidth), unitless=True, moving=gaussian.moving)
    return kernel if isinstance(kernel, Stein) else Stein(kernel)
