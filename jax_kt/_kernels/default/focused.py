"""A kernel for draws that are followed by the values which matter most."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from ..._backend.arrays import AnyArray, get_array_namespace, matmul
from ..._backend.config import BackendConfig
from ..._backend.dispatch import run_nondifferentiable
from ..._backend.factorisation import compute_cholesky, solve_cholesky
from ..._backend.threads import limit_blas_threads
from ..._validation import is_traced
from ..base import (
    AbstractTiledKernel,
    Exactness,
    ExplicitFeatures,
    Kernel,
    Rows,
    transpose_features,
)
from ..pairwise import compute_dot_products
from .kernel import DefaultKernel, apply_soft_clip

# The variance of the focus's term, for each unit of the variance of the rest.
_EMPHASIS = 30
# The default kernel's variance is at least about this, unless the pilot's values hardly vary.
# Dividing by less would only magnify a constant, whose rounding would drown the rest.
_MIN_FOCUS_VARIANCE = 3.0
# In standard deviations, the smallest residual that is stretched, and the largest after that.
_MIN_RESIDUAL = 0.02
_MAX_RESIDUAL = 4.0
# No coreset could match more products of coordinates with residuals than this.
_MAX_PRODUCT_COUNT = 4096
# With fewer pilot rows than this for each coordinate, the regression would fit noise.
_MIN_ROWS_PER_COORDINATE = 4


class FocusedParts(NamedTuple):
    """Features, or coefficients of explicit features, for each term of `FocusedKernel`."""

    draw: Any
    focus: Any
    products: Any


class FocusedKernel(AbstractTiledKernel, ExplicitFeatures):
    """`draw_kernel` on the draw, plus `focus_kernel` on the values.

    If the first has linear features, a third term matches their products with what a linear
    model leaves of the values. The means of those are the error in a regression's slopes.
    """

    draw_kernel: AbstractTiledKernel
    focus_kernel: DefaultKernel
    emphasis: Float[Array, ""]
    regression: Float[Array, "coordinates k"] | None
    """From the linear features and the standardised values to standardised residuals."""

    def __call__(self, x: Array, y: Array) -> Float[Array, ""]:
        rows = self.compute_features(x[None])
        columns = transpose_features(self.compute_features(y[None]))
        return self.compute_tile(rows, columns, exact=True)[0, 0]

    def compute_features(self, points: Array) -> FocusedParts:
        xp = get_array_namespace(points, self.emphasis)
        x, values = xp.split(points, [points.shape[1] - len(self.focus_kernel.bandwidth)], axis=1)
        draw = self.draw_kernel.compute_features(x)
        focus = self.focus_kernel.compute_features(values)
        linear = self.draw_kernel.get_linear_features(draw)
        if self.regression is None or linear is None:
            return FocusedParts(draw, focus, None)
        standardised = self.focus_kernel.split_features(focus, axis=1).standardised
        residuals = matmul(xp.hstack([linear, standardised]), self.regression.astype(linear.dtype))
        # The products are as many as the means, for each value, and share the means' weight.
        residuals = apply_soft_clip(residuals, _MAX_RESIDUAL) / residuals.shape[1] ** 0.5
        return FocusedParts(draw, focus, (linear, residuals))

    def compute_tile(self, rows: Rows, columns: Rows, exact: Exactness) -> Float[Array, "r c"]:
        total = self.draw_kernel.compute_tile(rows.draw, columns.draw, exact)
        total += self.emphasis * self.focus_kernel.compute_tile(rows.focus, columns.focus, exact)
        if rows.products is None:
            return total
        linear, residual = map(compute_dot_products, rows.products, columns.products)
        return total + linear * residual

    def compute_diagonal(self, rows: Rows) -> Float[Array, " n"]:
        total = self.draw_kernel.compute_diagonal(rows.draw)
        total += self.emphasis * self.focus_kernel.compute_diagonal(rows.focus)
        if rows.products is None:
            return total
        linear, residual = (jnp.square(factor).sum(axis=1) for factor in rows.products)
        return total + linear * residual

    def compute_pair_values(self, first: Rows, second: Rows) -> Float[Any, " n"]:
        total = self.draw_kernel.compute_pair_values(first.draw, second.draw)
        total += self.emphasis * self.focus_kernel.compute_pair_values(first.focus, second.focus)
        if first.products is None:
            return total
        factors = zip(first.products, second.products, strict=True)
        linear, residual = ((left * right).sum(axis=1) for left, right in factors)
        return total + linear * residual

    @property
    def loops_over_coordinates(self) -> bool:
        return True

    @property
    def has_costly_features(self) -> bool:
        return True

    @property
    def supports_numpy(self) -> bool:
        return self.draw_kernel.supports_numpy

    def translate_origin(self, offset: Shaped[Any, " d"]) -> "FocusedKernel":
        dimension = len(offset) - len(self.focus_kernel.bandwidth)
        return replace(
            self,
            draw_kernel=self.draw_kernel.translate_origin(offset[:dimension]),
            focus_kernel=self.focus_kernel.translate_origin(offset[dimension:]),
        )

    def estimate_tile_error(self, rows: Rows) -> Float[Array, ""] | float:
        return self.draw_kernel.estimate_tile_error(rows.draw)

    @property
    def explicit_features(self) -> ExplicitFeatures | None:
        return None if self.draw_kernel.explicit_features is None else self

    @property
    def _draw_features(self) -> ExplicitFeatures:
        assert self.draw_kernel.explicit_features is not None
        return self.draw_kernel.explicit_features

    def make_zero_coefficients(self, dtype: jnp.dtype, point_count: int) -> FocusedParts:
        products = None
        if self.regression is not None:
            row_count, value_count = self.regression.shape
            products = jnp.zeros((row_count - value_count, value_count), dtype)
        return FocusedParts(
            draw=self._draw_features.make_zero_coefficients(dtype, point_count),
            focus=self.focus_kernel.make_zero_coefficients(dtype, point_count),
            products=products,
        )

    def combine_features(self, rows: Rows, coefficients: FocusedParts) -> Float[Array, " n"]:
        focus_term = self.focus_kernel.combine_features(rows.focus, coefficients.focus)
        total = self._draw_features.combine_features(rows.draw, coefficients.draw)
        total += jnp.sqrt(self.emphasis) * focus_term
        if rows.products is None:
            return total
        linear, residuals = rows.products
        return total + (matmul(linear, coefficients.products) * residuals).sum(axis=1)

    def get_smooth_term(self, rows: Rows) -> tuple[Kernel, Float[Array, "n k"]]:
        kernel, points = self.focus_kernel.get_smooth_term(rows.focus)
        return kernel * self.emphasis, points


class FocusParameters(NamedTuple):
    emphasis: Float[Array, ""]
    regression: Float[Array, "coordinates k"] | None


def fit_focus_parameters(
    *,
    draw_kernel: AbstractTiledKernel,
    focus_kernel: DefaultKernel,
    pilot: Shaped[AnyArray, "m d"],
    pilot_values: Float[AnyArray, "m k"],
) -> FocusParameters:
    """On the host this runs in NumPy, which takes far less time than XLA takes to compile it."""
    kernels = draw_kernel, focus_kernel
    is_on_host = get_array_namespace(pilot, pilot_values) is np and not is_traced(kernels)
    if not (is_on_host and draw_kernel.supports_numpy):
        return run_nondifferentiable(_fit_on_device, *kernels, pilot, pilot_values)
    draw_kernel, focus_kernel = jax.device_get(kernels)
    # Outliers may overflow before they are clipped.
    with np.errstate(over="ignore", under="ignore"), limit_blas_threads():
        draw = draw_kernel.compute_features(pilot)
        focus = focus_kernel.compute_features(pilot_values)
        parameters = _fit_to_features(draw_kernel, focus_kernel, draw=draw, focus=focus)
    with jax.ensure_compile_time_eval():
        return jax.device_put(parameters)


def _fit_on_device(
    backend: BackendConfig,
    draw_kernel: AbstractTiledKernel,
    focus_kernel: DefaultKernel,
    pilot: Shaped[Array, "m d"],
    pilot_values: Float[Array, "m k"],
) -> FocusParameters:
    draw = backend.prevent_fusion(lambda: draw_kernel.compute_features(pilot), pilot)
    focus = backend.prevent_fusion(lambda: focus_kernel.compute_features(pilot_values), pilot)
    return _fit_to_features(draw_kernel, focus_kernel, draw=draw, focus=focus)


def _fit_to_features(
    draw_kernel: AbstractTiledKernel, focus_kernel: DefaultKernel, *, draw: Rows, focus: Rows
) -> FocusParameters:
    xp = get_array_namespace(focus)
    # The lower quartile leaves out the heavy terms of modes and categories, which the focus must
    # not drown. The mean serves where most draws are equal.
    distances = _compute_half_squared_distances(draw_kernel, draw)
    draw_variance = xp.maximum(1.5 * xp.quantile(distances, 0.25), distances.mean() / _EMPHASIS)
    focus_variance = _compute_half_squared_distances(focus_kernel, focus).mean()
    emphasis = (
        _EMPHASIS
        * xp.maximum(draw_variance, 1e-6)
        / xp.maximum(focus_variance, _MIN_FOCUS_VARIANCE)
    )

    linear = draw_kernel.get_linear_features(draw)
    values = focus_kernel.split_features(focus, axis=1).standardised
    if (
        linear is None
        or linear.shape[1] * values.shape[1] > _MAX_PRODUCT_COUNT
        or linear.shape[1] * _MIN_ROWS_PER_COORDINATE > len(values)
    ):
        return FocusParameters(emphasis, None)
    return FocusParameters(emphasis, _fit_regression(linear, values))


def _compute_half_squared_distances(kernel: AbstractTiledKernel, rows: Rows) -> Float[Any, " m"]:
    """Between successive points, in the kernel's space. Their mean is the kernel's variance."""
    end = len(jax.tree.leaves(rows)[0]) // 2 * 2
    first = jax.tree.map(lambda leaf: leaf[0:end:2], rows)
    second = jax.tree.map(lambda leaf: leaf[1:end:2], rows)
    diagonal = kernel.compute_pair_values(rows, rows)
    return (diagonal[0:end:2] + diagonal[1:end:2]) / 2 - kernel.compute_pair_values(first, second)


def _fit_regression(
    linear: Float[AnyArray, "m r"], values: Float[AnyArray, "m k"]
) -> Float[Any, "coordinates k"]:
    xp = get_array_namespace(linear, values)
    covariance = matmul(linear.T, linear)
    ridge = 1e-4 * xp.diagonal(covariance).max() + 1e-12
    factor = compute_cholesky(covariance + ridge * xp.eye(len(covariance), dtype=linear.dtype))
    slopes = solve_cholesky(factor, matmul(linear.T, values))
    regression = xp.vstack([-slopes, xp.eye(values.shape[1], dtype=values.dtype)])
    residual_sd = (values - matmul(linear, slopes)).std(axis=0)
    return regression / xp.maximum(residual_sd, _MIN_RESIDUAL)[None]
