"""Products with a Gram matrix, one tile at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend.arrays import merge_tiles, split_into_tiles
from .._kernels.base import Rows, transpose_features
from .compensated import CompensatedFloat, add_compensated
from .gram_operator import GramOperator


class WeightedTile(NamedTuple):
    features: Rows
    weights: Float[Array, "*tiles width"]


def sum_kernel_columns(
    operator: GramOperator,
    rows: Int[Array, " r"],
    columns: Int[Array, " c"],
    weights: Float[Array, " c"],
) -> Float[Array, " r"]:
    """gram[rows, columns] @ weights."""
    row_tiles = split_into_tiles(rows, operator.backend.tile_size)
    width = operator.backend.tile_area // row_tiles.shape[1]
    # Gathered outside the loop, where a backward pass scatters once rather than for each tile.
    column_tiles = WeightedTile(
        operator.gather_rows(split_into_tiles(columns, width)), split_into_tiles(weights, width)
    )
    zeros = jnp.zeros(row_tiles.shape, operator.dtype)

    @jax.checkpoint
    def add_columns(sums: CompensatedFloat, tile: WeightedTile) -> tuple[CompensatedFloat, None]:
        operator.backend.report_progress("summing kernels", len(column_tiles.weights))
        features = transpose_features(tile.features)

        def sum_rows(indices: Array) -> Array:
            return (operator.compute_rows(indices, features) * tile.weights[None]).sum(axis=1)

        return add_compensated(sums, CompensatedFloat(lax.map(sum_rows, row_tiles), zeros)), None

    sums, _ = lax.scan(add_columns, CompensatedFloat(zeros, zeros), column_tiles)
    return merge_tiles(sums.high, len(rows))
