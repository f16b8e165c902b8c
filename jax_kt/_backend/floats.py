"""Floating-point operations whose plain forms differ between CPUs, GPUs and TPUs."""

import math
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .arrays import AnyArray, get_array_namespace

# A part of log 2 whose multiples are exact in float32.
_SHORT_LOG_2 = 355 / 512


def exp(values: Float[AnyArray, "..."]) -> Float[Any, "..."]:
    """By default, a TPU's errs by about 100 units in the last place."""
    if isinstance(values, np.ndarray):
        return np.exp(values)
    return lax.exp(values, accuracy=lax.AccuracyMode.HIGHEST)


@jax.custom_jvp
def expm1(values: Float[Array, "..."]) -> Float[Array, "..."]:
    """exp(x) - 1 for x up to about 0, in a third of the time that XLA's takes on a CPU."""
    if values.dtype != jnp.float32:
        return lax.expm1(values, accuracy=lax.AccuracyMode.HIGHEST)
    values = jnp.where(values < -80, -80, values)
    # The sum is rounded to a whole number, which then lies in its last bits.
    shifted = values * math.log2(math.e) + 1.5 * 2**23
    doublings = lax.bitcast_convert_type(shifted, jnp.int32) - 0x4B400000
    rounded = doublings.astype(values.dtype)
    rest = values - rounded * _SHORT_LOG_2 - rounded * (math.log(2) - _SHORT_LOG_2)
    series = reduce(lambda tail, k: 1 / math.factorial(k) + rest * tail, range(8, 1, -1), 0.0)
    scale = lax.bitcast_convert_type((doublings + 127) << 23, values.dtype)
    return scale * (rest + rest * rest * series) + (scale - 1)


# Differentiating the series would store each of its terms.
expm1.defjvps(lambda tangent, _, values: tangent * exp(values))


def is_positive(values: Float[AnyArray, "..."]) -> Bool[AnyArray, "..."]:
    """Subnormal numbers count as 0. A GPU keeps them, and their reciprocals overflow."""
    return values >= jnp.finfo(values.dtype).tiny


def get_safe_denominator(values: Float[Any, "..."]) -> Float[Any, "..."]:
    """The positive values, and 1 in place of the rest."""
    return get_array_namespace(values).where(is_positive(values), values, 1)


def compute_safe_sqrt(squared: Float[Array, "..."]) -> Float[Array, "..."]:
    """The square root, with value and gradient 0 at or below 0."""
    return jnp.where(is_positive(squared), jnp.sqrt(get_safe_denominator(squared)), 0)


def compute_power_of_two(exponent: Int[Array, "..."], dtype: jnp.dtype) -> Float[Array, "..."]:
    """Exact, which `ldexp` and `exp2` are not on a TPU; 0 or infinity beyond the normal range."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponent, info.minexp - 1, info.maxexp) + (1 - info.minexp)
    return lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, dtype)
