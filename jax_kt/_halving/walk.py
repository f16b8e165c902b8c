"""The general self-balancing walk, on vectors or on the functions k(x, .)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend.arrays import matmul, merge_tiles, split_into_tiles
from .._backend.config import BackendConfig
from .._backend.xla_workarounds import make_indices, sum_weighted_rows
from .._linalg.gram_operator import GramOperator


class _Steps(NamedTuple):
    indices: Int[Array, "*tiles p"]
    inverse_thresholds: Float[Array, "*tiles p"]
    uniforms: Float[Array, "*tiles p"]


def run_walk(
    space: GramOperator | Float[Array, "n d"],
    thresholds: Float[Array, " n"],
    uniforms: Float[Array, " n"],
    backend: BackendConfig,
) -> Float[Array, " n"]:
    """The walk's multipliers for the rows of a matrix, or for an operator's k(x, .)."""
    all_indices = make_indices(len(space))
    columns = space.gather_columns(all_indices) if isinstance(space, GramOperator) else None

    def run_tile(psi: Array, steps: _Steps) -> tuple[Array, Array]:
        """psi is held by its coordinates, or by its values at the operator's points."""
        if isinstance(space, GramOperator):
            vectors = space.compute_rows(steps.indices, columns)
            gram = space.compute_submatrix(steps.indices)
            psi_products = psi[steps.indices]
        else:
            vectors = space[steps.indices]
            gram = matmul(vectors, vectors.T)
            psi_products = sum_weighted_rows(psi, vectors.T)
        multipliers = _compute_multipliers(gram, psi_products, steps, backend.unroll)
        return psi + sum_weighted_rows(multipliers, vectors), multipliers

    steps = _Steps(all_indices, (1 / thresholds).astype(uniforms.dtype), uniforms)
    tiles = _Steps(*(split_into_tiles(field, backend.decisions_per_tile) for field in steps))
    psi_length = len(space) if isinstance(space, GramOperator) else space.shape[1]
    _, multipliers = lax.scan(run_tile, jnp.zeros(psi_length, uniforms.dtype), tiles)
    return merge_tiles(multipliers, len(space))


def _compute_multipliers(
    gram: Float[Array, "p p"], psi_products: Float[Array, " p"], steps: _Steps, unroll: int
) -> Float[Array, " p"]:
    def take_step(psi_products: Array, index: Array) -> tuple[Array, Array]:
        ratio = psi_products[index] * steps.inverse_thresholds[index]
        sign = jnp.where(steps.uniforms[index] < (1 + ratio) / 2, -1, 1)
        multiplier = jnp.where(jnp.abs(ratio) > 1, -ratio, sign)
        return psi_products + multiplier * gram[index], multiplier

    _, multipliers = lax.scan(take_step, psi_products, jnp.arange(len(gram)), unroll=unroll)
    return multipliers
