"""Weighted sums of a whole Gram matrix, at twice the working precision."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend.arrays import split_into_tiles
from .._backend.floats import compute_power_of_two
from .._kernels.base import transpose_features
from .compensated import CompensatedFloat, add_compensated, sum_compensated
from .gram_operator import GramOperator
from .products import WeightedTile


class WeightedPoints(NamedTuple):
    indices: Int[Array, "*tiles n"]
    """Into a `GramOperator`."""
    weights: Float[Array, "*tiles n"]
    """At most 1 in magnitude."""


class _Diagonal(NamedTuple):
    """Row tile i meets column tile i + `shift`, cyclically."""

    shift: Int[Array, "*diagonals"]
    copy_count: Float[Array, "*diagonals"]
    """2 if the diagonal also stands for its mirror image, and otherwise 1."""


def compute_bilinear_form(
    operator: GramOperator,
    left: WeightedPoints,
    right: WeightedPoints | None = None,
    axes: tuple[str, ...] = (),
) -> CompensatedFloat:
    """The sum of u k(x, y) v, over each x of weight u in `left` and y of weight v in `right`.

    Without `right` the sum is that of `left` with itself, from half the tiles. Within
    `shard_map`, the devices along `axes` share the tiles.
    """
    backend = operator.backend
    rows = _split_points(left, backend.tile_size)
    columns = rows if right is None else _split_points(right, backend.tile_size)
    row_tile_count = len(rows.indices)
    column_tile_count = len(columns.indices)
    shifts = jnp.arange(row_tile_count // 2 + 1 if right is None else column_tile_count)
    is_mirrored = (right is None) & (shifts > 0) & (2 * shifts < row_tile_count)
    diagonals = _Diagonal(shifts, (1 + is_mirrored).astype(operator.dtype))
    bound = _compute_value_bound(operator)

    local_tiles = jnp.arange(row_tile_count)
    if axes:
        local_tiles = lax.axis_index(axes) + jnp.arange(0, row_tile_count, lax.axis_size(axes))
    row_tiles = WeightedTile(
        features=operator.gather_rows(rows.indices[local_tiles]),
        weights=rows.weights[local_tiles] * (local_tiles < row_tile_count)[:, None],
    )
    column_tiles = WeightedTile(operator.gather_columns(columns.indices), columns.weights)
    zero = CompensatedFloat(jnp.zeros((), operator.dtype), jnp.zeros((), operator.dtype))

    # Checkpoints keep the backward pass to one tile at a time as well.
    @jax.checkpoint
    def add_tile(
        total: CompensatedFloat, pair: tuple[WeightedTile, WeightedTile]
    ) -> tuple[CompensatedFloat, None]:
        row_tile, column_tile = pair

        def compute_terms() -> Array:
            tile = operator.compute_tile(row_tile.features, column_tile.features)
            return tile * column_tile.weights[None] * row_tile.weights[:, None]

        terms = backend.prevent_fusion(compute_terms, row_tile.features)
        return add_compensated(total, sum_compensated(terms, bound)), None

    @jax.checkpoint
    def add_diagonal(total: CompensatedFloat, diagonal: _Diagonal) -> tuple[CompensatedFloat, None]:
        backend.report_progress("summing kernels", len(shifts))
        partner_tiles = (local_tiles + diagonal.shift) % column_tile_count
        partners = jax.tree.map(lambda leaf: leaf[partner_tiles], column_tiles)
        part, _ = lax.scan(add_tile, zero, (row_tiles, partners))
        part = CompensatedFloat(diagonal.copy_count * part.high, diagonal.copy_count * part.low)
        return add_compensated(total, part), None

    total, _ = lax.scan(add_diagonal, zero, diagonals)
    if axes:
        totals = lax.all_gather(total, axes)
        total, _ = lax.scan(lambda a, b: (add_compensated(a, b), None), zero, totals)
    return total


def _compute_value_bound(operator: GramOperator) -> Float[Array, ""]:
    """A power of two that no kernel value exceeds in magnitude.

    The diagonal bounds a positive-definite kernel. If a constant was subtracted, the triangle
    inequality bounds every value by four times the largest in any one row.
    """
    columns = transpose_features(operator.features)
    first_row = operator.compute_rows(jnp.zeros(1, jnp.int32), columns)
    bound = jnp.maximum(jnp.abs(operator.compute_diagonal()).max(), 4 * jnp.abs(first_row).max())
    return compute_power_of_two(jnp.frexp(lax.stop_gradient(bound))[1], operator.dtype)


def _split_points(points: WeightedPoints, tile_size: int) -> WeightedPoints:
    return WeightedPoints(*(split_into_tiles(field, tile_size) for field in points))
