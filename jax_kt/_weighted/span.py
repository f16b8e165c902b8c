"""A partial Cholesky factorisation of a pool's Gram matrix, extended by one block at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._backend.arrays import matmul
from .._backend.factorisation import compute_cholesky
from .._backend.xla_workarounds import sum_weighted_rows
from .._kernels.base import transpose_features
from .._linalg.gram_operator import GramOperator
from .._summary.landmarks import Landmarks
from .solver import find_min_ridge


class ShiftedKernel(NamedTuple):
    """The kernel plus a constant, which weights that sum to 1 integrate exactly."""

    operator: GramOperator
    constant: Float[Array, ""]

    def compute_rows(self, indices: Int[Array, " m"]) -> Float[Array, "m n"]:
        columns = transpose_features(self.operator.features)
        return self.operator.compute_rows(indices, columns) + self.constant

    def compute_submatrix(self, indices: Int[Array, " m"]) -> Float[Array, "m m"]:
        return self.operator.compute_submatrix(indices) + self.constant

    def compute_diagonal(self) -> Float[Array, " n"]:
        return self.operator.compute_diagonal() + self.constant

    def factorise_gram(
        self, indices: Int[Array, " m"], gram: Float[Array, "m m"]
    ) -> tuple[Landmarks, Float[Array, ""]]:
        """The factor of the pivots' `gram` plus the least ridge that it needs, and that ridge."""
        ridge = find_min_ridge(gram / self.constant) * self.constant
        factor = compute_cholesky(gram + ridge * jnp.eye(len(gram), dtype=gram.dtype))
        return Landmarks(indices, factor), ridge


class Span(NamedTuple):
    """The projection of each point's kernel function onto the span of those of some pivots."""

    coordinates: Float[Array, "slots n"]
    """In an orthonormal basis. The row of an empty slot is zero."""
    variances: Float[Array, " n"]
    """The squared norm of the remainder."""
    ridge: Float[Array, ""]
    """A variance below this is rounding error."""


class Shortlist(NamedTuple):
    """The points from which one block of pivots is selected."""

    indices: Int[Array, " m"]
    is_available: Bool[Array, " m"]
    residuals: Float[Array, " m"]
    """The values of a function less its projection onto the span."""


class _PivotingState(NamedTuple):
    factor: Float[Array, "block m"]
    variances: Float[Array, " m"]
    shortlist: Shortlist


def select_pivot_block(
    kernel: ShiftedKernel,
    span: Span,
    shortlist: Shortlist,
    *,
    block_size: int,
    compute_priorities: Callable[[Array, Array, Array], Float[Array, " m"]],
) -> Int[Array, " block"]:
    """Continue the factorisation within `shortlist`, and return the pivots.

    Each pivot maximises `compute_priorities(step, variances, residuals)`.
    """
    coordinates = span.coordinates[:, shortlist.indices]
    covariance = kernel.compute_submatrix(shortlist.indices) - matmul(coordinates.T, coordinates)

    def select_pivot(state: _PivotingState, step: Array) -> tuple[_PivotingState, Array]:
        factor, variances, (indices, is_available, residuals) = state
        priorities = jnp.nan_to_num(compute_priorities(step, variances, residuals))
        pivot = jnp.argmax(jnp.where(is_available, priorities, -jnp.inf))
        scale = lax.rsqrt(variances[pivot])
        row = (covariance[pivot] - sum_weighted_rows(factor[:, pivot], factor)) * scale
        next_state = _PivotingState(
            factor=factor.at[step].set(row),
            variances=jnp.maximum(variances - row * row, span.ridge),
            shortlist=Shortlist(
                indices,
                is_available=is_available.at[pivot].set(False),
                residuals=residuals - row * (residuals[pivot] * scale),
            ),
        )
        return next_state, pivot

    initial_state = _PivotingState(
        factor=jnp.zeros((block_size, len(covariance)), covariance.dtype),
        variances=span.variances[shortlist.indices] + span.ridge,
        shortlist=shortlist,
    )
    _, pivots = lax.scan(select_pivot, initial_state, jnp.arange(block_size))
    return shortlist.indices[pivots]
