"""The weighted sum of a kernel between each two blocks of points."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend.arrays import ceil_div, matmul, split_into_tiles
from .._linalg.gram_operator import GramOperator


def compute_block_sums(
    operator: GramOperator, weights: Float[Array, "blocks m"]
) -> Float[Array, "blocks blocks"]:
    """Block i consists of the operator's points i m to (i + 1) m - 1.

    A long block is split into pieces that fit in a tile, and short pieces share a tile.
    """
    block_count = len(weights)
    # Small tiles waste less of the symmetry, which saves only the tiles below the diagonal.
    tile_size = operator.backend.tile_size // 2
    indices = jnp.arange(weights.size, dtype=jnp.int32).reshape(weights.shape)
    _, pieces_per_block, piece_length = split_into_tiles(indices, tile_size).shape
    piece_count = block_count * pieces_per_block
    tile_count = ceil_div(piece_count, tile_size // piece_length)
    pieces_per_tile = ceil_div(piece_count, tile_count)

    def arrange_in_tiles(values: Array) -> Array:
        pieces = split_into_tiles(values, tile_size).reshape(piece_count, piece_length)
        padding = [(0, tile_count * pieces_per_tile - piece_count), (0, 0)]
        return jnp.pad(pieces, padding).reshape(tile_count, -1)

    tile_indices = arrange_in_tiles(indices)
    row_features = operator.gather_rows(tile_indices)
    column_features = operator.gather_columns(tile_indices)
    is_in_piece = np.eye(pieces_per_tile, dtype=bool).repeat(piece_length, axis=1)
    piece_weights = jnp.where(is_in_piece[None], arrange_in_tiles(weights)[:, None], 0)

    def sum_tile(pair: Int[Array, " 2"]) -> Float[Array, "pieces pieces"]:
        row, column = pair
        rows = jax.tree.map(lambda leaf: leaf[row], row_features)
        columns = jax.tree.map(lambda leaf: leaf[column], column_features)
        tile = operator.backend.prevent_fusion(partial(operator.compute_tile, rows, columns), rows)
        return matmul(matmul(piece_weights[row], tile), piece_weights[column].T)

    row_tiles, column_tiles = np.triu_indices(tile_count)
    tile_sums = lax.map(sum_tile, jnp.asarray(np.c_[row_tiles, column_tiles], jnp.int32))
    upper = jnp.zeros((tile_count, pieces_per_tile) * 2, tile_sums.dtype)
    upper = upper.at[row_tiles, :, column_tiles].set(tile_sums)
    upper = jnp.triu(upper.reshape(tile_count * pieces_per_tile, -1)[:piece_count, :piece_count])
    piece_sums = upper + jnp.triu(upper, 1).T
    return piece_sums.reshape((block_count, pieces_per_block) * 2).sum(axis=(1, 3))
