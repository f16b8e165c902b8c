"""Kernel halving of long blocks, one tile of pairs at a time, in memory linear in the block."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._backend.arrays import matmul, merge_tiles, split_into_tiles
from .._linalg.gram_operator import GramOperator
from .kernel_halving import Pairs, compute_pair_gram, compute_recursive_thresholds, halve_pairs


class Halves(NamedTuple):
    kept: Int[Array, "lanes half"]
    rejected: Int[Array, "lanes half"]
    weights: Float[Array, "lanes half"]
    errors: Float[Array, "2 lanes width"]
    """At each point of a block: psi, and what psi would be had every x' been kept."""


class _HalvingState(NamedTuple):
    keep_second: Bool[Array, "lanes tiles pairs"]
    errors: Float[Array, "lanes 2 tiles 2 pairs"]
    sigma_squared: Float[Array, " lanes"]


def halve_blocks(
    operator: GramOperator,
    indices: Int[Array, "lanes width"],
    weights: Float[Array, "lanes width"],
    uniforms: Float[Array, "lanes half"],
    delta: ArrayLike,
    lanes_per_block: int | Int[Array, ""] = 1,
) -> Halves:
    """Halve blocks side by side; `delta` is the failure probability of one pair.

    `lanes_per_block` may be traced, so one compiled loop serves blocks of every length. Only the
    tile being decided is sequential. Each lane then adds that tile's effect to psi at
    its own points, which is how earlier pairs reach later ones.
    """
    backend = operator.backend
    lane_count, width = indices.shape

    def split_pairs(values: Array) -> Array:
        """Shape (lanes, tiles, 2, pairs); the padding pairs have weight zero."""
        members = values[:, 0::2], values[:, 1::2]
        return jnp.stack([split_into_tiles(m, backend.decisions_per_tile) for m in members], axis=2)

    index_tiles = split_pairs(indices)
    weight_tiles = split_pairs(weights)
    uniform_tiles = split_into_tiles(uniforms, backend.decisions_per_tile)
    _, tile_count, _, pair_count = index_tiles.shape
    columns = operator.gather_columns(index_tiles.reshape(lane_count, -1))
    first_lanes = jnp.arange(lane_count) // lanes_per_block * lanes_per_block

    def decide_pairs(
        gram: Array, weights: Array, uniforms: Array, psi: Array, sigma_squared: Array
    ) -> tuple[Array, Array]:
        pairs = Pairs(compute_pair_gram(gram), weights[0], weights[1])
        sigma_squared, thresholds = compute_recursive_thresholds(
            pairs, sigma_squared=sigma_squared, delta=delta, unroll=backend.unroll
        )
        keep_second = halve_pairs(
            pairs,
            thresholds=thresholds,
            uniforms=uniforms,
            psi_products=psi[0] - psi[1],
            unroll=backend.unroll,
        )
        return keep_second, sigma_squared

    def halve_tile(step: Array, state: _HalvingState) -> _HalvingState:
        backend.report_progress("balancing pairs", lanes_per_block * tile_count)
        tile = first_lanes + step // tile_count, step % tile_count
        rows = index_tiles[tile].reshape(lane_count, -1)
        tile_weights = weight_tiles[tile]
        keep_second, sigma_squared = jax.vmap(decide_pairs)(
            operator.compute_submatrix(rows),
            tile_weights,
            uniform_tiles[tile],
            state.errors[:, 0][tile],
            state.sigma_squared,
        )
        steps = jnp.where(keep_second, -tile_weights[:, 0], tile_weights[:, 1])
        steps = jnp.stack([steps, -tile_weights[:, 0]], axis=1)
        effect = matmul(jnp.concatenate([steps, -steps], 2), operator.compute_rows(rows, columns))
        return _HalvingState(
            keep_second=state.keep_second.at[tile].set(keep_second),
            errors=state.errors + effect.reshape(state.errors.shape),
            sigma_squared=sigma_squared,
        )

    state = _HalvingState(
        keep_second=jnp.zeros(uniform_tiles.shape, bool),
        errors=jnp.zeros((lane_count, 2, tile_count, 2, pair_count), operator.dtype),
        sigma_squared=jnp.zeros(lane_count, operator.dtype),
    )
    state = lax.fori_loop(0, lanes_per_block * tile_count, halve_tile, state)
    keep_second = merge_tiles(state.keep_second, width // 2)
    return Halves(
        kept=jnp.where(keep_second, indices[:, 1::2], indices[:, 0::2]),
        rejected=jnp.where(keep_second, indices[:, 0::2], indices[:, 1::2]),
        weights=weights[:, 0::2] + weights[:, 1::2],
        errors=state.errors.transpose(1, 0, 2, 4, 3).reshape(2, lane_count, -1)[..., :width],
    )
