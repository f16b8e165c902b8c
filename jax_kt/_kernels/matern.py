"""The Matern function of any positive order. JAX has no Bessel K, and tiles need speed."""

import math
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial import chebyshev

from .._backend.floats import compute_safe_sqrt, exp, get_safe_denominator, is_positive

_MAX_CLOSED_FORM_DEGREE = 8
# Below this log r, the fall from 1 is proportional to r^(2s), or nothing.
_LOG_TINY = -40


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def compute_matern(order: float, squared: Float[Array, "..."]) -> Float[Array, "..."]:
    """2^(1 - s) r^s K_s(r) / Gamma(s), for s = `order` and r^2 = `squared`."""
    cutoff_radius, exponent, coefficients = _fit_series(order, np.finfo(squared.dtype).eps.item())
    r = jnp.minimum(compute_safe_sqrt(squared), 3 * cutoff_radius)
    degree = order - 0.5
    if degree.is_integer() and degree <= _MAX_CLOSED_FORM_DEGREE:
        p = int(degree)
        polynomial = 0
        for j in range(p, -1, -1):
            polynomial = polynomial * r + 2**j * math.comb(p, j) / math.perm(2 * p, j)
        return polynomial * exp(-r)
    fraction = jnp.minimum(r / cutoff_radius, 1)
    warped = jnp.sqrt(fraction) if exponent == 0.5 else exp(exponent * jnp.log(fraction))
    # Clenshaw's recurrence, at twice the point on [-1, 1].
    twice = 4 * warped - 2
    last = previous = 0
    for coefficient in coefficients[:0:-1]:
        last, previous = twice * last + (coefficient - previous), last
    return jnp.where(r > 0, 0.5 * twice * last + (coefficients[0] - previous), 1)


@compute_matern.defjvp
def _differentiate_matern(order: float, primals: tuple[Array], tangents: tuple[Array]):
    """The slope is again Matern, which keeps second derivatives right where points meet."""
    (squared,) = primals
    (tangent,) = tangents
    value = compute_matern(order, squared)
    if order > 1:
        return value, tangent * compute_matern(order - 1, squared) / (4 * (1 - order))
    if order == 0.5:
        derivative = -0.5 * value / jnp.sqrt(get_safe_denominator(squared))
    else:
        derivative = (
            order * (value - compute_matern(order + 1, squared)) / get_safe_denominator(squared)
        )
    return value, tangent * jnp.where(is_positive(squared), derivative, 0)


@cache
def _fit_series(order: float, eps: float) -> tuple[float, float, list[float]]:
    """R, p and a Chebyshev series in (r / R)^p, where the value is negligible past R.

    The power p smooths the term r^(2s), which no polynomial in r could follow.
    """
    decades = -math.log(eps)
    cutoff_radius = decades + 2 * math.sqrt(order * decades)
    exponent = min(order / 2, 0.5)

    def evaluate_nodes(nodes: np.ndarray) -> Any:
        return _compute_by_quadrature(
            order, math.log(cutoff_radius) + np.log((nodes + 1) / 2) / exponent
        )

    coefficients = chebyshev.chebinterpolate(evaluate_nodes, 160)
    return cutoff_radius, exponent, chebyshev.chebtrim(coefficients, max(eps / 2, 1e-13)).tolist()


def _compute_by_quadrature(order: float, log_r: np.ndarray) -> np.ndarray:
    """The mean of exp(-r^2 / 4T) for T ~ Gamma(s), by the trapezoid rule in log T."""
    step = 0.2 / math.sqrt(1 + order)
    clipped_log_r = np.maximum(log_r, _LOG_TINY)
    log_t = np.arange(2 * _LOG_TINY - 9, math.log(50 + 3 * order), step)
    density = step * np.exp(order * log_t - np.exp(log_t) - math.lgamma(order))
    values = np.exp(-np.exp(2 * clipped_log_r[:, None] - log_t) / 4) @ density
    return 1 - (1 - values) * np.exp(2 * order * (log_r - clipped_log_r))
