"""The weights that minimise the MMD between a few points and a target."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend.factorisation import compute_cholesky, solve_cholesky
from .._backend.floats import get_safe_denominator
from .._backend.xla_workarounds import sum_weighted_rows

_MAX_STEP_COUNT = 40
# The penalty on a difference between the weights of near-duplicates, in units of the ridge.
_TIE_PENALTY = 8
# The final duality gap, as a fraction of the ridge.
_RELATIVE_GAP = 1e-5


class _InteriorPoint(NamedTuple):
    """An iterate of the interior-point method. Equal weights are all 1."""

    weights: Float[Array, " s"]
    dual_variables: Float[Array, " s"]
    step_count: Int[Array, ""]

    @property
    def duality_gap(self) -> Float[Array, ""]:
        return jnp.mean(self.weights * self.dual_variables)


class _Step(NamedTuple):
    primal: Float[Array, " s"]
    dual: Float[Array, " s"]


def solve_optimal_weights(
    gram: Float[Array, "s s"], error: Float[Array, " s"], *, nonnegative: bool
) -> Float[Array, " s"]:
    """Weights summing to 1, given the `error` that equal weights leave at each point.

    The unknown is the change from equal weights. It is small, so little cancels, and the
    ridge on it cannot make the result worse than no change.
    """
    size = len(error)
    # Changes sum to zero, so row and column means do not matter, and would only add rounding.
    means = gram.mean(axis=0)
    centred = gram - means[None] - means[:, None] + means.mean()
    magnitude = lax.stop_gradient(jnp.abs(gram).max(axis=0).mean())
    scale = get_safe_denominator(magnitude)
    hessian = centred / scale + 1 / size
    initial_gradient = (error - error.mean()) * (size / scale)
    ridge = find_min_ridge(lax.stop_gradient(hessian))
    # Rounding alone would decide how near-duplicates share their weight, so they are tied.
    diagonal = jnp.diagonal(hessian)
    duplicate_mask = (diagonal[None] + diagonal[:, None] - 2 * hessian < ridge).astype(gram.dtype)
    laplacian = jnp.diag(duplicate_mask.sum(axis=0)) - duplicate_mask
    hessian += ridge * (jnp.eye(size, dtype=gram.dtype) + _TIE_PENALTY * laplacian)

    fixed_hessian = lax.stop_gradient(hessian)
    fixed_gradient = lax.stop_gradient(initial_gradient)
    if nonnegative:
        solution = _solve_interior_point(fixed_hessian, fixed_gradient, _RELATIVE_GAP * ridge)
        change = solution.weights - 1
        compute_newton_step = _build_barrier_solver(fixed_hessian, solution)
    else:
        compute_newton_step = _build_newton_solver(fixed_hessian)
        change = compute_newton_step(fixed_gradient)
    # A Newton step of length zero gives the solution its derivatives.
    gradient = initial_gradient + sum_weighted_rows(change, hessian)
    step = compute_newton_step(gradient - lax.stop_gradient(gradient))
    is_improvement = jnp.sum(change * (initial_gradient + gradient)) <= 0
    weights = jnp.where(is_improvement, 1 + change + step, 1)
    if nonnegative:
        # Weights this small are zeros that the barrier kept off the boundary.
        weights = jnp.where(weights > 3 * jnp.finfo(weights.dtype).eps ** 0.5, weights, 0)
    return weights / weights.sum()


def get_rounding_ridge(size: int, dtype: jnp.dtype) -> Float[Array, ""]:
    """A ridge just above the rounding in a Gram matrix of `size` points with entries near 1."""
    return jnp.asarray(jnp.finfo(dtype).eps * (16 + size / 4), dtype)


def find_min_ridge(matrix: Float[Array, "s s"]) -> Float[Array, ""]:
    """The rounding ridge, doubled until `matrix` plus half of it has a Cholesky factor."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)

    def is_too_small(ridge: Array) -> Array:
        factor = compute_cholesky(matrix + ridge / 2 * identity)
        return jnp.isnan(factor[-1, -1]) & (ridge < 1)

    min_ridge = get_rounding_ridge(len(matrix), matrix.dtype)
    return lax.while_loop(is_too_small, lambda ridge: 2 * ridge, min_ridge)


def _solve_interior_point(
    hessian: Float[Array, "s s"], initial_gradient: Float[Array, " s"], max_gap: Float[Array, ""]
) -> _InteriorPoint:
    """Minimise the quadratic over positive weights of a fixed sum, by Mehrotra's method.

    General solvers hold the bounds as a dense matrix, which makes each step several times slower.
    """

    def take_step(point: _InteriorPoint) -> _InteriorPoint:
        weights, dual_variables, step_count = point
        gradient = initial_gradient + sum_weighted_rows(weights - 1, hessian)
        compute_newton_step = _build_barrier_solver(hessian, point)

        def compute_step(target_products: Array) -> _Step:
            """Aim at weights * dual_variables = `target_products`, but keep both positive."""
            primal = compute_newton_step(gradient - target_products / weights)
            dual = (target_products - dual_variables * primal) / weights - dual_variables
            overshoot = jnp.maximum(-primal / weights, -dual / dual_variables).max()
            length = 1 / jnp.maximum(overshoot / 0.99, 1)
            return _Step(length * primal, length * dual)

        def apply_step(step: _Step) -> _InteriorPoint:
            return _InteriorPoint(weights + step.primal, dual_variables + step.dual, step_count + 1)

        predictor = compute_step(jnp.zeros_like(weights))
        centring_factor = (apply_step(predictor).duality_gap / point.duality_gap) ** 3
        target_gap = jnp.maximum(centring_factor * point.duality_gap, max_gap / 4)
        return apply_step(compute_step(target_gap - predictor.primal * predictor.dual))

    def should_continue(point: _InteriorPoint) -> Array:
        return (point.duality_gap > max_gap) & (point.step_count < _MAX_STEP_COUNT)

    ones = jnp.ones_like(initial_gradient)
    initial_point = _InteriorPoint(
        weights=ones,
        dual_variables=ones * (jnp.abs(initial_gradient).max() + max_gap),
        step_count=jnp.int32(0),
    )
    return lax.while_loop(should_continue, take_step, initial_point)


def _build_barrier_solver(
    hessian: Float[Array, "s s"], point: _InteriorPoint
) -> Callable[[Array], Array]:
    """The Newton solver with the barrier's curvature at `point` added."""
    return _build_newton_solver(hessian + jnp.diag(point.dual_variables / point.weights))


def _build_newton_solver(matrix: Float[Array, "s s"]) -> Callable[[Array], Array]:
    """Maps a gradient to the best step that sums to zero."""
    factor = compute_cholesky(matrix)
    shift = solve_cholesky(factor, jnp.ones(len(matrix), matrix.dtype))

    def compute_step(gradient: Float[Array, " s"]) -> Float[Array, " s"]:
        step = -solve_cholesky(factor, gradient)
        return step - shift * (step.sum() / shift.sum())

    return compute_step
