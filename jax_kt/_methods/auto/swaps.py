"""Improve a coreset by chains of swaps, guided by feedback on its lasting errors.

A single swap mostly disturbs the kernel's few leading features, such as the means, so plain
descent stalls while many weaker features are still wrong. Two things get past that. Within a
round, swaps are forced in a chain and only the best prefix is kept, so that uphill moves can cancel
each other. Across rounds, the error is integrated and added to the objective: leading features
average out, and weak, lasting ones build up until they are worth fixing.

A cost is half the change in (size x MMD)^2.
"""

import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._backend.config import BackendConfig
from ..._backend.xla_workarounds import (
    find_approximate_argmin,
    gather_entries,
    gather_in_bounds,
    sum_weighted_rows,
)
from .config import AutoConfig

# The cost of a swap that must not happen. It is finite so that it can be masked.
_FORBIDDEN_COST = 1e30
# Two points count as one if their kernel value is above this part of k(x, x).
_DUPLICATE_THRESHOLD = 1 - 3e-7


class _Coreset(NamedTuple):
    indices: Int[Array, " slots"]
    errors: Float[Array, " n"]
    """At each pool point, the kernel summed over the coreset, less the target for that sum."""


class _SwapState(NamedTuple):
    current: _Coreset
    best: _Coreset
    feedback: Float[Array, " n"]


class _Schedule(NamedTuple):
    feedback_weight: Float[Any, "*rounds"]
    search_weight: Float[Any, "*rounds"]
    """How much the errors count in the search for candidates."""


class _Candidates(NamedTuple):
    """A round's swaps: each slot's point may be replaced by any of several others."""

    old: Int[Array, " slots"]
    new: Int[Array, "candidates slots"]


class _ChainStep(NamedTuple):
    swap_indices: Int[Array, "*steps groups"]
    """The swap that was taken from each group, or -1 for none."""
    cost: Float[Array, "*steps"]


class _Chain(NamedTuple):
    swap_indices: Int[Array, " swaps"]
    """Flat indices into `_Candidates.new`."""
    is_applied: Bool[Array, " swaps"]


def refine_by_swaps(
    backend: BackendConfig,
    *,
    gram: Float[Array, "n n"],
    initial: Int[Array, " slots"],
    initial_residual: Float[Array, " n"],
    target_offset: Float[Array, " n"],
    max_multiplicities: Int[Array, " n"],
    active_mask: Bool[Array, " slots"],
    round_count: int,
    config: AutoConfig,
) -> Int[Array, " slots"]:
    """The best coreset met in `round_count` rounds from `initial`, which itself counts.

    The errors of `initial` are gram @ `initial_residual` - `target_offset`. Only the slots in
    `active_mask` belong to the coreset. Their number is a multiple of `config.swaps_per_step`.
    """
    all_indices = jnp.arange(len(gram), dtype=jnp.int32)
    half_diagonal = gather_entries(gram, all_indices, all_indices) / 2
    duration = np.clip(config.feedback_duration * round_count, 2, config.max_feedback_round_count)
    retention = float(1 - 1 / duration)

    def run_round(state: _SwapState, schedule: _Schedule) -> tuple[_SwapState, None]:
        backend.report_progress("refining", round_count)
        selected, errors = state.current
        feedback = retention * state.feedback + config.feedback_gain * errors
        marginal_costs = errors + schedule.feedback_weight * feedback
        remaining = max_multiplicities.at[selected].add(
            -active_mask.astype(max_multiplicities.dtype), wrap_negative_indices=False
        )
        entry_costs = jnp.where(remaining > 0, half_diagonal, _FORBIDDEN_COST)
        search_costs = entry_costs + schedule.search_weight * marginal_costs

        new = _find_swap_candidates(gram, half_diagonal, selected, search_costs, config)
        exit_costs = gather_in_bounds(half_diagonal - marginal_costs, selected)
        costs = (
            gather_in_bounds(entry_costs + marginal_costs, new)
            + jnp.where(active_mask, exit_costs, _FORBIDDEN_COST)[None]
            - gather_entries(gram, selected[None], new)
        )
        candidates = _Candidates(selected, new)
        chain = _find_swap_chain(gram, candidates, costs, config)
        current = _apply_chain(gram, state.current, candidates, chain)
        return _SwapState(current, _select_better(current, state.best, active_mask), feedback), None

    # Small signed weights lose less to rounding than two large sums and their difference would.
    start = _Coreset(initial, sum_weighted_rows(initial_residual, gram) - target_offset)
    state = _SwapState(current=start, best=start, feedback=jnp.zeros_like(start.errors))
    state, _ = lax.scan(run_round, state, _build_schedule(round_count, gram.dtype, config))
    return state.best.indices


def _build_schedule(round_count: int, dtype: jnp.dtype, config: AutoConfig) -> _Schedule:
    progress = np.minimum(np.linspace(0, 1 / (1 - config.settling_fraction), round_count - 1), 1)
    feedback_weights = np.append(1 - progress**2, 0)
    # The errors move as the chain goes on, so until the end they count half.
    ramp = config.first_search_weight * 2.0 ** np.minimum(np.arange(round_count), 30)
    search_weights = np.minimum(np.where(feedback_weights > 0, 0.5, 1), ramp)
    return _Schedule(feedback_weights.astype(dtype), search_weights.astype(dtype))


def _find_swap_candidates(
    gram: Float[Array, "n n"],
    half_diagonal: Float[Array, " n"],
    selected: Int[Array, " slots"],
    search_costs: Float[Array, " n"],
    config: AutoConfig,
) -> Int[Array, "candidates slots"]:
    """For each slot, the most promising replacement in each of several ranges of the pool."""
    range_count = config.candidates_per_slot
    rows = gather_in_bounds(gram, selected)
    own_half_diagonal = gather_in_bounds(half_diagonal, selected)[:, None]
    # Swapping a point for its own repeat costs nothing, and would use up the chain.
    is_duplicate = rows > (own_half_diagonal + half_diagonal[None]) * _DUPLICATE_THRESHOLD
    costs = jnp.where(is_duplicate, _FORBIDDEN_COST, own_half_diagonal - rows + search_costs[None])
    positions = find_approximate_argmin(costs.reshape(len(selected), range_count, -1), 8)
    return positions.T + len(gram) // range_count * np.arange(range_count, dtype=np.int32)[:, None]


def _find_swap_chain(
    gram: Float[Array, "n n"],
    candidates: _Candidates,
    costs: Float[Array, "candidates slots"],
    config: AutoConfig,
) -> _Chain:
    """Force the cheapest swaps in turn, each slot and point at most once; keep the best prefix.

    The slots form groups. In each step, each group proposes one swap, and the cheapest non-empty
    set of the proposals is taken.
    """
    group_count = config.swaps_per_step
    groups = np.arange(group_count, dtype=np.int32)
    points = jnp.vstack([candidates.old, candidates.new])

    def take_step(costs: Array, _: None) -> tuple[Array, _ChainStep]:
        # Swap i belongs to group i % group_count.
        proposed = find_approximate_argmin(costs.reshape(-1, group_count).T) * group_count + groups
        interactions = _compute_interactions(gram, points, proposed)
        pair_costs = jnp.where(
            np.eye(group_count, dtype=bool),
            gather_in_bounds(costs, proposed)[None],
            gather_entries(interactions, groups[:, None], proposed[None]),
        )
        is_taken, step_cost = _find_cheapest_subset(pair_costs)
        costs += sum(is_taken[group] * interactions[group] for group in range(group_count))
        return costs, _ChainStep(jnp.where(is_taken > 0, proposed, -1), step_cost)

    _, steps = lax.scan(take_step, costs.ravel(), length=config.count_steps(len(candidates.old)))
    return _keep_cheapest_prefix(steps)


def _find_cheapest_subset(
    pair_costs: Float[Array, "g g"],
) -> tuple[Float[Array, " g"], Float[Array, ""]]:
    """The cheapest non-empty subset of some swaps, as ones and zeros, and its cost.

    A subset costs the sum of `pair_costs[i, j]` over its members i <= j.
    """
    all_subsets = itertools.product([0, 1], repeat=len(pair_costs))
    subsets = np.array([subset for subset in all_subsets if any(subset)], pair_costs.dtype)
    pair_masks = np.triu(subsets[:, :, None] * subsets[:, None, :]).reshape(len(subsets), -1)
    subset_costs = (pair_masks * pair_costs.reshape(1, -1)).sum(axis=1)
    best = find_approximate_argmin(subset_costs)
    return gather_in_bounds(jnp.asarray(subsets), best), gather_in_bounds(subset_costs, best)


def _keep_cheapest_prefix(steps: _ChainStep) -> _Chain:
    """Apply the swaps of the first steps, as many as give the least total cost; possibly none."""
    step_count = len(steps.cost)
    # Row k has ones for the first k steps.
    prefix_masks = np.tri(step_count + 1, step_count, -1, dtype=steps.cost.dtype)
    prefix_length = find_approximate_argmin((prefix_masks * steps.cost[None]).sum(axis=1))
    is_applied = (prefix_length > np.arange(step_count)[:, None]) & (steps.swap_indices >= 0)
    return _Chain(jnp.maximum(steps.swap_indices, 0).ravel(), is_applied.ravel())


def _compute_interactions(
    gram: Float[Array, "n n"], points: Int[Array, "rows slots"], proposed: Int[Array, " g"]
) -> Float[Array, "g swaps"]:
    """How much making each `proposed` swap adds to the cost of every swap.

    The first row of `points` holds each slot's point, and the others its candidates.
    """
    slot_count = points.shape[1]
    slots = lax.rem(proposed, np.int32(slot_count))
    moved = gather_in_bounds(points.ravel(), jnp.stack([slots, slot_count + proposed]))
    old_rows, new_rows = gather_entries(gram, moved[:, :, None, None], points[None, None])
    changes = new_rows - old_rows
    has_conflict = (slots[:, None, None] == np.arange(slot_count, dtype=np.int32)[None, None]) | (
        moved[1, :, None, None] == points[None, 1:]
    )
    interactions = jnp.where(has_conflict, _FORBIDDEN_COST, changes[:, 1:] - changes[:, :1])
    return interactions.reshape(len(proposed), -1)


def _apply_chain(
    gram: Float[Array, "n n"], coreset: _Coreset, candidates: _Candidates, chain: _Chain
) -> _Coreset:
    slot_count = len(coreset.indices)
    slots = lax.rem(chain.swap_indices, np.int32(slot_count))
    old = gather_in_bounds(candidates.old, slots)
    # A swap that is not applied replaces its point by itself, and so changes no error.
    new = jnp.where(
        chain.is_applied, gather_in_bounds(candidates.new.ravel(), chain.swap_indices), old
    )
    changes = gather_in_bounds(gram, new) - gather_in_bounds(gram, old)
    return _Coreset(
        indices=coreset.indices.at[slots].add(new - old, wrap_negative_indices=False),
        errors=coreset.errors + changes.sum(axis=0),
    )


def _select_better(
    first: _Coreset, second: _Coreset, active_mask: Bool[Array, " slots"]
) -> _Coreset:
    """The one with the lower MMD, from a difference of squares in which little cancels."""
    error_sums = first.errors + second.errors
    terms = gather_in_bounds(error_sums, first.indices) - gather_in_bounds(
        error_sums, second.indices
    )
    is_first_better = jnp.where(active_mask, terms, 0).sum() < 0
    return _Coreset(*(jnp.where(is_first_better, a, b) for a, b in zip(first, second, strict=True)))
