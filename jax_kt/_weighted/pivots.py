"""Select and exchange points by pivoted Cholesky factorisation, one block of slots at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._backend.arrays import ceil_div, find_top_indices, matmul
from .._backend.factorisation import solve_cholesky, solve_lower_triangular
from .._backend.floats import get_safe_denominator
from .._backend.xla_workarounds import sum_weighted_rows
from .._linalg.gram_operator import GramOperator
from .solver import get_rounding_ridge, solve_optimal_weights
from .span import ShiftedKernel, Shortlist, Span, select_pivot_block

_BLOCK_COUNT = 8
_CANDIDATES_PER_SLOT = 8


class Pivots(NamedTuple):
    indices: Int[Array, " size"]
    coordinates: Float[Array, "size n"]
    """Each point's projection onto the span of the pivots, in an orthonormal basis."""


class _SamplingState(NamedTuple):
    span: Span
    available_weights: Float[Array, " n"]
    """Zero at the pivots so far."""


class _RefinementState(NamedTuple):
    indices: Int[Array, " size"]
    best_indices: Int[Array, " size"]
    best_loss: Float[Array, ""]


def sample_pivots(
    key: PRNGKeyArray, operator: GramOperator, weights: Float[Array, " n"], size: int
) -> Pivots:
    """Sample each point in proportion to its weight times its unexplained variance."""
    point_count = len(operator)
    block_size = ceil_div(size, _BLOCK_COUNT)
    block_count = ceil_div(size, block_size)
    shortlist_length = min(_CANDIDATES_PER_SLOT * block_size, point_count)
    weights = weights.astype(operator.dtype)
    constant = jnp.sum(weights * operator.compute_diagonal()) / weights.sum()
    kernel = ShiftedKernel(operator, get_safe_denominator(constant))
    # The largest of log probabilities plus Gumbel noise are a sample without replacement.
    noise_shape = (block_count, point_count + block_size * shortlist_length)
    noise = jax.random.gumbel(key, noise_shape, operator.dtype)

    def sample_block(state: _SamplingState, block_index: Array) -> tuple[_SamplingState, Array]:
        operator.backend.report_progress("pivoting", block_count)
        span = state.span
        shortlist_noise, pivot_noise = jnp.split(noise[block_index], [point_count])
        log_probabilities = jnp.log(state.available_weights * (span.variances + span.ridge))
        priorities = log_probabilities + shortlist_noise
        indices = find_top_indices(priorities, shortlist_length)
        # Dividing by the probability of being shortlisted undoes the shortlist's bias.
        log_inclusion = jnp.minimum(log_probabilities[indices] - priorities[indices].min(), 0)
        offsets = pivot_noise.reshape(block_size, -1)
        offsets += (jnp.log(weights[indices]) - log_inclusion)[None]
        pivots = select_pivot_block(
            kernel,
            span,
            Shortlist(
                indices,
                is_available=state.available_weights[indices] > 0,
                residuals=jnp.zeros(shortlist_length, operator.dtype),
            ),
            block_size=block_size,
            compute_priorities=lambda step, variances, _: jnp.log(variances) + offsets[step],
        )
        next_state = _SamplingState(
            span=_extend_span(kernel, span, pivots, first_slot=block_index * block_size),
            available_weights=state.available_weights.at[pivots].set(0),
        )
        return next_state, pivots

    empty_span = Span(
        coordinates=jnp.zeros((block_count * block_size, point_count), operator.dtype),
        variances=kernel.compute_diagonal(),
        ridge=get_rounding_ridge(size, operator.dtype) * kernel.constant,
    )
    state, pivots = lax.scan(
        sample_block, _SamplingState(empty_span, weights), jnp.arange(block_count)
    )
    return Pivots(pivots.ravel()[:size], state.span.coordinates[:size])


def _extend_span(
    kernel: ShiftedKernel, span: Span, pivots: Int[Array, " block"], *, first_slot: Array
) -> Span:
    rows = kernel.compute_rows(pivots) - matmul(span.coordinates[:, pivots].T, span.coordinates)
    gram = rows[:, pivots] + span.ridge * jnp.eye(len(pivots), dtype=rows.dtype)
    landmarks, _ = kernel.factorise_gram(pivots, gram)
    # Once the rank is exhausted, rounding errors would otherwise grow from block to block.
    bounds = jnp.sqrt(span.variances)[None]
    coordinates = jnp.clip(landmarks.compute_coordinates(rows), -bounds, bounds)
    return span._replace(
        coordinates=lax.dynamic_update_slice_in_dim(span.coordinates, coordinates, first_slot, 0),
        variances=jnp.maximum(span.variances - _sum_squared_rows(coordinates), 0),
    )


def refine_pivots(
    operator: GramOperator,
    indices: Int[Array, " size"],
    *,
    target_embedding: Float[Array, " n"],
    is_allowed: Bool[Array, " n"],
    nonnegative: bool,
    round_count: int,
) -> Int[Array, " size"]:
    """In each round, exchange one block of `indices`. Return the best set that was visited."""
    # Where rounding hides the difference between two rounds, the later one is preferred.
    tolerance = 4 * jnp.finfo(operator.dtype).eps

    def run_round(round_index: Array, state: _RefinementState) -> _RefinementState:
        operator.backend.report_progress("refining", round_count + 1)
        indices = state.indices
        gram = operator.compute_submatrix(indices)
        kernel = ShiftedKernel(operator, constant=jnp.diagonal(gram).mean())
        targets = target_embedding[indices]
        weights = solve_optimal_weights(gram, gram.mean(axis=1) - targets, nonnegative=nonnegative)
        # The squared MMD up to a constant, relative to the kernel's scale.
        loss = jnp.sum(weights * (sum_weighted_rows(weights, gram) - 2 * targets)) / kernel.constant
        is_best = loss <= state.best_loss + tolerance

        def exchange_block() -> Array:
            slots = _find_least_useful_slots(kernel, indices, gram, weights)
            return _replace_slots(
                kernel,
                indices,
                slots,
                target_embedding=target_embedding,
                is_allowed=is_allowed,
                nonnegative=nonnegative,
            )

        # The last iteration only evaluates the result of the last round.
        return _RefinementState(
            indices=lax.cond(round_index < round_count, exchange_block, lambda: indices),
            best_indices=jnp.where(is_best, indices, state.best_indices),
            best_loss=jnp.where(is_best, loss, state.best_loss),
        )

    initial_state = _RefinementState(indices, indices, jnp.asarray(jnp.inf, operator.dtype))
    return lax.fori_loop(0, round_count + 1, run_round, initial_state).best_indices


def _find_least_useful_slots(
    kernel: ShiftedKernel,
    indices: Int[Array, " size"],
    gram: Float[Array, "size size"],
    weights: Float[Array, " size"],
) -> Int[Array, " block"]:
    """Without a point, the squared MMD grows by its squared weight over its precision."""
    landmarks, _ = kernel.factorise_gram(indices, gram + kernel.constant)
    precision = solve_cholesky(landmarks.factor, jnp.eye(len(gram), dtype=gram.dtype))
    loss_increases = jnp.square(weights) / jnp.diagonal(precision)
    return find_top_indices(-loss_increases, ceil_div(len(indices), _BLOCK_COUNT))


def _replace_slots(
    kernel: ShiftedKernel,
    indices: Int[Array, " size"],
    slots: Int[Array, " block"],
    *,
    target_embedding: Float[Array, " n"],
    is_allowed: Bool[Array, " n"],
    nonnegative: bool,
) -> Int[Array, " size"]:
    """Empty the `slots`, then fill each with the point that lowers the squared MMD most."""
    is_kept = jnp.ones(len(indices), bool).at[slots].set(False)
    rows = jnp.where(is_kept[:, None], kernel.compute_rows(indices), 0)
    landmarks, ridge = kernel.factorise_gram(indices, jnp.where(is_kept[None], rows[:, indices], 0))
    coordinates = landmarks.compute_coordinates(rows)
    variances = jnp.maximum(kernel.compute_diagonal() - _sum_squared_rows(coordinates), 0)
    targets = target_embedding + kernel.constant
    target_coordinates = solve_lower_triangular(
        landmarks.factor, jnp.where(is_kept, targets[indices], 0)
    )
    residuals = targets - sum_weighted_rows(target_coordinates, coordinates)

    def compute_log_gains(_: Array | None, variances: Array, residuals: Array) -> Array:
        """The logarithm of the fall in the squared MMD from adding each point."""
        useful_residuals = residuals if nonnegative else jnp.abs(residuals)
        return 2 * jnp.log(jnp.maximum(useful_residuals, 1e-18)) - jnp.log(variances)

    is_selected = jnp.zeros(len(is_allowed), bool).at[indices].max(is_kept)
    is_available = is_allowed & ~is_selected
    log_gains = compute_log_gains(None, variances + ridge, residuals)
    shortlist_indices = find_top_indices(
        jnp.where(is_available, log_gains, -jnp.inf),
        min(_CANDIDATES_PER_SLOT * len(slots), len(is_allowed)),
    )
    pivots = select_pivot_block(
        kernel,
        Span(coordinates, variances, ridge),
        Shortlist(shortlist_indices, is_available[shortlist_indices], residuals[shortlist_indices]),
        block_size=len(slots),
        compute_priorities=compute_log_gains,
    )
    return indices.at[slots].set(pivots)


def _sum_squared_rows(rows: Float[Array, "m n"]) -> Float[Array, " n"]:
    return jnp.square(rows).sum(axis=0)
