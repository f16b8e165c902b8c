"""Simple operations, in the forms for which XLA's CPU back end generates fast code."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from .._validation import is_traced
from .arrays import matmul


def make_indices(count: int) -> Int[Array, " count"]:
    """0 to count - 1."""
    return prevent_constant_folding(jnp.arange(count, dtype=jnp.int32))


def prevent_constant_folding(values: Any) -> Any:
    """XLA would compute on a long constant while compiling, and very slowly."""
    return lax.optimization_barrier(values) if is_traced(values) else values


def gather_in_bounds(array: Array, indices: Int[Any, "..."]) -> Array:
    """array[indices], for indices known to be valid. XLA would compile checks for each gather."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def gather_entries(matrix: Array, rows: Int[Any, "..."], columns: Int[Any, "..."]) -> Array:
    """matrix[rows, columns]. XLA would first write out every pair of indices."""
    return gather_in_bounds(matrix.ravel(), rows * matrix.shape[1] + columns)


def gather_one_each(
    array: Shaped[Array, "batch n *rest"], indices: Int[Array, " batch"]
) -> Shaped[Array, "batch *rest"]:
    """array[i, indices[i]] for each i, by one flat index."""
    batch_size, length, *rest = array.shape
    starts = jnp.arange(batch_size, dtype=jnp.int32) * length
    return gather_in_bounds(array.reshape(-1, *rest), starts + indices)


def sum_weighted_rows(weights: Float[Array, " r"], gram: Float[Array, "r c"]) -> Float[Array, " c"]:
    """weights @ gram. With a second row, XLA takes its fast matrix routine."""
    return matmul(jnp.stack([weights, weights]), gram)[0]


def find_first_index(
    values: Float[Array, "*batch n"], minimum: Float[Array, "*batch"]
) -> Int[Array, "*batch"]:
    """The first index in each row that holds `minimum`, or else the last index.

    XLA vectorises `min` but not `argmin`.
    """
    length = values.shape[-1]
    indices = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), values.shape)
    return jnp.where(values <= minimum[..., None], indices, length - 1).min(axis=-1)


def find_minimum_and_index(
    values: Float[Array, "*batch n"],
) -> tuple[Float[Array, "*batch"], Int[Array, "*batch"]]:
    """`min` and `argmin` of the last axis, in one reduction."""

    def select_lower(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple:
        first_value, first_index = first
        second_value, second_index = second
        wins_tie = (first_value == second_value) & (first_index < second_index)
        is_first = (first_value < second_value) | wins_tie
        return jax.tree.map(partial(jnp.where, is_first), first, second)

    axis = values.ndim - 1
    indices = lax.broadcasted_iota(jnp.int32, values.shape, axis)
    initial = jnp.array(jnp.inf, values.dtype), jnp.int32(values.shape[axis] - 1)
    return lax.reduce((values, indices), initial, select_lower, [axis])


def find_approximate_argmin(
    values: Float[Array, "*batch n"], segment_count: int = 1
) -> Int[Array, "*batch"]:
    """As `argmin` of finite values, in one pass, but blind to their last log2(n) bits.

    Where that pass is long, `segment_count` equal segments are first compared side by side.
    """
    mask = (1 << (values.shape[-1] - 1).bit_length()) - 1
    # Each index replaces its value's low bits. The shift keeps zeros from becoming subnormal.
    bits = lax.bitcast_convert_type(values.astype(jnp.float32) + 1e-37, jnp.int32)
    indices = lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
    tagged = lax.bitcast_convert_type((bits & ~mask) | indices, jnp.float32)
    tagged = reduce(lambda a, b: jnp.where(a < b, a, b), jnp.split(tagged, segment_count, axis=-1))
    return lax.bitcast_convert_type(tagged.min(axis=-1), jnp.int32) & mask
