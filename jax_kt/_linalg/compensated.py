"""Arithmetic on pairs of floats, for sums whose terms nearly cancel."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._backend.arrays import split_into_tiles

# Longer runs leave remainders so large that their own sum rounds noticeably.
_RUN_LENGTH = 512


class CompensatedFloat(NamedTuple):
    """The number high + low, held at twice the precision of either."""

    high: Float[Array, "..."]
    low: Float[Array, "..."]


def add_compensated(a: CompensatedFloat, b: CompensatedFloat) -> CompensatedFloat:
    high = a.high + b.high
    from_b = high - a.high
    lost = (a.high - (high - from_b)) + (b.high - from_b)
    low = lost + a.low + b.low
    carried = high + low
    return CompensatedFloat(carried, low - (carried - high))


def multiply_compensated(a: CompensatedFloat, factor: Float[Array, ""]) -> CompensatedFloat:
    # Products of half-length numbers are exact, with or without fused multiply-add.
    x = _split_mantissa(a.high)
    y = _split_mantissa(factor)
    upper = add_compensated(
        CompensatedFloat(x.high * y.high, x.low * y.low),
        CompensatedFloat(x.high * y.low, a.low * factor),
    )
    return add_compensated(upper, CompensatedFloat(x.low * y.high, jnp.zeros_like(a.low)))


def sum_compensated(terms: Float[Array, "r c"], bound: Float[Array, ""]) -> CompensatedFloat:
    """The sum of all `terms`, none of which exceeds the power of two `bound`."""
    low = jnp.zeros((), terms.dtype)
    while terms.size > 1:
        runs = split_into_tiles(terms if terms.shape[-1] > 1 else terms.ravel(), _RUN_LENGTH)
        bound *= 2 ** (runs.shape[-1] - 1).bit_length()
        # Multiples of this quantum add up without rounding, in any order.
        quantum = bound * jnp.finfo(terms.dtype).eps
        high = lax.round(runs * (1 / quantum), lax.RoundingMethod.TO_NEAREST_EVEN) * quantum
        terms = high.sum(axis=-1).ravel()
        low += (runs - high).sum(axis=-1).sum()
    return CompensatedFloat(terms.reshape(()), low)


def _split_mantissa(value: Float[Array, "..."]) -> CompensatedFloat:
    info = jnp.finfo(value.dtype)
    high = lax.reduce_precision(lax.stop_gradient(value), info.nexp, info.nmant // 2)
    return CompensatedFloat(high, value - high)
