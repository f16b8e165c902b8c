"""Recombination: keep r of many weighted points, and the sums of r features with them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._backend.factorisation import compute_orthogonal_basis
from .._backend.floats import get_safe_denominator, is_positive
from .._backend.xla_workarounds import sum_weighted_rows
from .._statistics.resampling import count_halving_levels


class Recombined(NamedTuple):
    indices: Int[Array, " r"]
    weights: Float[Array, " r"]


class _Groups(NamedTuple):
    """Each column is a group of points.

    Sums down columns need no scatter, whose order of addition varies from run to run on a GPU.
    """

    indices: Int[Array, "members groups"]
    weights: Float[Array, "members groups"]


class _EliminationState(NamedTuple):
    null_vectors: Float[Array, "r groups"]
    group_weights: Float[Array, " groups"]
    active_mask: Bool[Array, " groups"]


def recombine_points(features: Float[Array, "n r"], weights: Float[Array, " n"]) -> Recombined:
    """r points with new weights that preserve each feature's sum. One feature must be constant.

    Each level merges the points into 2r groups, and eliminates half of the groups.
    """
    point_count, rank = features.shape
    level_count = max(count_halving_levels(point_count, rank), 1)
    indices = jnp.arange(rank << level_count, dtype=jnp.int32).reshape(-1, 2 * rank)
    weights = jnp.pad(weights, (0, indices.size - point_count)).reshape(indices.shape)

    def halve_groups(groups: _Groups, _: None) -> tuple[_Groups, None]:
        group_weights = groups.weights.sum(axis=0)
        denominators = get_safe_denominator(group_weights)
        member_features = features.at[groups.indices].get(mode="clip")
        sums = (member_features * groups.weights[..., None]).sum(axis=0)
        # An empty group gets a point's features, so that it does not raise the rank of the means.
        means = jnp.where(
            is_positive(group_weights)[:, None], sums / denominators[:, None], features[:1]
        )
        state = _eliminate_groups(means, group_weights)
        (active_groups,) = jnp.nonzero(state.active_mask, size=rank)
        new_weights = groups.weights * (state.group_weights / denominators)[None]

        def split_groups(table: Array) -> Array:
            """Each remaining group becomes two, of its even and its odd rows."""
            return jnp.pad(table[:, active_groups], [(0, len(table)), (0, 0)]).reshape(table.shape)

        return _Groups(split_groups(groups.indices), split_groups(new_weights)), None

    groups, _ = lax.scan(halve_groups, _Groups(indices, weights), length=level_count)
    return Recombined(
        indices=jnp.minimum(groups.indices[0, :rank], point_count - 1),
        weights=groups.weights[0, :rank],
    )


def _eliminate_groups(
    means: Float[Array, "groups r"], group_weights: Float[Array, " groups"]
) -> _EliminationState:
    """Move the weights along r null vectors in turn, each until one more weight is zero."""
    rank = means.shape[1]

    def eliminate_group(step: Array, state: _EliminationState) -> _EliminationState:
        null_vectors, group_weights, active_mask = state
        direction = jnp.where(active_mask, null_vectors[step], 0)
        step_limits = jnp.where(
            is_positive(jnp.abs(direction)),
            group_weights / jnp.abs(direction),
            jnp.finfo(group_weights.dtype).max,
        )
        eliminated = jnp.argmin(jnp.where(active_mask, step_limits, jnp.inf))
        group_weights -= jnp.sign(direction[eliminated]) * step_limits[eliminated] * direction
        active_mask = active_mask.at[eliminated].set(False)
        # A Householder reflection leaves the later vectors orthonormal, and zero at `eliminated`.
        column = jnp.where(jnp.arange(rank) >= step, null_vectors[:, eliminated], 0)
        reflector = column.at[step].add(jnp.copysign(jnp.linalg.norm(column), column[step]))
        reflector *= lax.rsqrt(jnp.maximum(jnp.sum(reflector * reflector) / 2, 1e-30))
        null_vectors -= reflector[:, None] * sum_weighted_rows(reflector, null_vectors)[None]
        group_weights = jnp.where(active_mask, jnp.maximum(group_weights, 0), 0)
        return _EliminationState(null_vectors, group_weights, active_mask)

    initial_state = _EliminationState(
        null_vectors=compute_orthogonal_basis(means, mode="complete")[:, rank:].T,
        group_weights=group_weights,
        active_mask=jnp.ones(2 * rank, bool),
    )
    return lax.fori_loop(0, rank, eliminate_group, initial_state)
