"""Sums over coordinates for every pair of points in a tile."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .base import Exactness

# The number of coordinates that fuse into one pass over a tile. Up to this many, that pass also
# beats a matrix product.
FUSED_COORDINATE_COUNT = 16


def fold_coordinates(
    combine: Callable[[Array, Array, Array], Array],
    initial_value: float,
    rows: Float[Array, "r d *parts"],
    columns: Float[Array, "d *parts c"],
) -> Float[Array, "r c"]:
    """Apply tile = combine(tile, x, y) for each coordinate; x and y broadcast against the tile."""

    def add_coordinate(tile: Array, coordinate: tuple[Array, Array]) -> tuple[Array, None]:
        x, y = coordinate
        return combine(tile, x[..., :, None], y[..., None, :]), None

    tile = jnp.full_like(rows, initial_value, shape=(len(rows), columns.shape[-1]))
    unroll = True if len(columns) <= 2 * FUSED_COORDINATE_COUNT else FUSED_COORDINATE_COUNT
    tile, _ = lax.scan(add_coordinate, tile, (jnp.moveaxis(rows, 0, -1), columns), unroll=unroll)
    return tile


def sum_coordinates(
    term: Callable[[Array, Array], Array],
    rows: Float[Array, "r d"],
    columns: Float[Array, "d c"],
    exact: Exactness,
) -> Float[Array, "r c"]:
    """The sum of term(x, y) over the coordinates.

    Only accelerators insist on the `exact` form for many, and a reduction is one launch there.
    """
    if exact is True and len(columns) > 2 * FUSED_COORDINATE_COUNT:
        return term(rows[:, :, None], columns[None]).sum(axis=1)
    return fold_coordinates(lambda total, x, y: total + term(x, y), 0, rows, columns)


def compute_dot_products(
    rows: Float[Array, "r d"], columns: Float[Array, "d c"]
) -> Float[Array, "r c"]:
    if len(columns) <= FUSED_COORDINATE_COUNT:
        return sum_coordinates(operator.mul, rows, columns, exact=True)
    return jnp.matmul(rows, columns, precision="highest")


def append_norms(points: Float[Array, "n d"]) -> Float[Array, "n d+2"]:
    """(u, |u|^2, 1) for each point u, so that squared distances are one matrix product."""
    norms = jnp.sum(points * points, axis=1, keepdims=True)
    return jnp.concatenate([points, norms, jnp.ones_like(norms)], axis=1)


def compute_squared_distances(
    rows: Float[Array, "r features"],
    columns: Float[Array, "features c"],
    exact: Exactness,
    has_cusp: bool,
) -> Float[Array, "r c"]:
    """Of points from `append_norms`. A kernel that `has_cusp` magnifies rounding near zero."""

    def compute_by_product() -> Array:
        # Rounding down a little puts equal points at or below zero.
        shrinkage = 1 - 4 * jnp.finfo(rows.dtype).eps if has_cusp else 1
        parts = [-2 * rows[:, :-2], shrinkage * rows[:, -1:], shrinkage * rows[:, -2:-1]]
        return jnp.matmul(jnp.concatenate(parts, axis=1), columns, precision="highest")

    # Otherwise a backward pass stores a tile for each coordinate, whichever branch runs.
    @jax.checkpoint
    def compute_by_differences() -> Array:
        return sum_coordinates(lambda x, y: jnp.square(x - y), rows[:, :-2], columns[:-2], exact)

    if exact is True:
        return compute_by_differences()
    return lax.cond(exact, compute_by_differences, compute_by_product)
