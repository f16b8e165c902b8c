"""Newton's method for the weights of least relative entropy that satisfy linear constraints.

The solution multiplies each prior weight by exp(dual_variables . features), up to a bound. The dual
variables minimise a convex function whose gradient is the constraints' residual plus a penalty.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .._backend.arrays import AnyArray, get_array_namespace
from .._backend.config import BackendConfig
from .._backend.control_flow import run_loop, run_until_done
from .._backend.factorisation import compute_cholesky, solve_cholesky

# No draw's weight falls to zero, so that there are always enough draws to select from.
MIN_FACTOR = 1e-20
# A quartic penalty keeps the dual variables finite where no weights can satisfy a constraint.
_QUARTIC_PENALTY = 1e-4
# The method ends when a full step would change the log weights by less than this mean square.
_TOLERANCE = 1e-4
_STEP_LENGTHS = 0.5 ** np.arange(-2, 10)
# The Hessian's diagonal is raised by this fraction, against its rounding error in float32.
_INITIAL_DAMPING = 1e-5
# With more features than this, a few conjugate gradient steps replace the factorisation.
_MAX_FACTORISED_SIZE = 640
_CONJUGATE_GRADIENT_STEPS = 8


class DualProblem(NamedTuple):
    features: Float[AnyArray, "r n"]
    prior: Float[AnyArray, " n"]
    max_factors: Float[AnyArray, " n"]
    targets: Float[AnyArray, " r"]
    """The required weighted sum of each feature."""
    penalties: Float[AnyArray, " r"]
    """The quadratic penalty on each dual variable. With 0, the constraint is exact."""


class NewtonState(NamedTuple):
    dual_variables: Float[AnyArray, " r"]
    log_factors: Float[AnyArray, " n"]
    damping: Float[AnyArray, ""]
    has_converged: Bool[AnyArray, ""]


def compute_factors(log_factors: AnyArray, max_factors: AnyArray) -> AnyArray:
    """The factors by which the prior weights are multiplied."""
    xp = get_array_namespace(log_factors, max_factors)
    return xp.minimum(xp.exp(xp.clip(log_factors, float(np.log(MIN_FACTOR)), 80)), max_factors)


def compute_penalty_gradient(dual_variables: AnyArray, penalties: AnyArray) -> AnyArray:
    return (penalties + _get_quartic_penalties(penalties) * dual_variables**2) * dual_variables


def solve_dual(
    backend: BackendConfig,
    problem: DualProblem,
    dual_variables: Float[AnyArray, " r"],
    max_step_count: int,
) -> NewtonState:
    """Minimise the dual function, starting from `dual_variables`."""
    xp = get_array_namespace(*problem)
    initial_state = NewtonState(
        dual_variables,
        log_factors=dual_variables @ problem.features,
        damping=xp.asarray(_INITIAL_DAMPING, dual_variables.dtype),
        has_converged=xp.asarray(False),
    )
    return run_until_done(
        xp,
        lambda state: _take_newton_step(problem, state),
        initial_state,
        is_done=lambda state: state.has_converged,
        max_step_count=max_step_count,
        static_trip_count=backend.is_accelerator,
    )


def _get_quartic_penalties(penalties: AnyArray) -> AnyArray:
    return _QUARTIC_PENALTY * (penalties > 0).astype(penalties.dtype)


def _take_newton_step(problem: DualProblem, state: NewtonState) -> NewtonState:
    xp = get_array_namespace(*problem)
    features = problem.features
    dual_variables = state.dual_variables
    factors = compute_factors(state.log_factors, problem.max_factors)
    weights = problem.prior * factors
    penalty_gradient = compute_penalty_gradient(dual_variables, problem.penalties)
    gradient = features @ weights - problem.targets + penalty_gradient

    # A weight at its bound has no curvature. It gets a little, which limits the step's length.
    curvatures = xp.where(factors < problem.max_factors, weights, 0.02 * weights)
    # Subnormal products are slow in NumPy.
    curvatures = xp.where(curvatures > MIN_FACTOR, curvatures, 0)
    ridge = problem.penalties + 3 * _get_quartic_penalties(problem.penalties) * dual_variables**2
    direction = -_solve_newton_system(features, curvatures, ridge, state.damping, gradient)
    # After a failed factorisation there is no step, and the next attempt has more damping.
    is_solved = xp.isfinite(direction).all()
    direction = xp.where(is_solved, direction, 0)
    log_changes = direction @ features
    decrement = -direction @ gradient

    # Differences of the dual function would cancel in float32, so the line search uses its slope.
    lengths = xp.asarray(_STEP_LENGTHS, direction.dtype)
    trial_logs = state.log_factors[None] + lengths[:, None] * log_changes[None]
    factor_changes = compute_factors(trial_logs, problem.max_factors[None]) - factors[None]
    trial_variables = dual_variables[None] + lengths[:, None] * direction[None]
    trial_penalties = compute_penalty_gradient(trial_variables, problem.penalties[None])
    slopes = factor_changes @ (problem.prior * log_changes) - decrement
    slopes += (trial_penalties - penalty_gradient[None]) @ direction
    length = xp.where(slopes <= 0.2 * decrement, lengths, lengths[-1] ** 2).max()

    # A trace of weight on far draws barely affects the decrement, but does affect the gradient.
    has_converged = is_solved & (decrement <= _TOLERANCE) & (gradient**2 <= _TOLERANCE).all()
    # No step follows the last one, so it must not overshoot.
    length = xp.where(has_converged, xp.minimum(length, 1), length)
    return NewtonState(
        dual_variables + length * direction,
        log_factors=state.log_factors + length * log_changes,
        damping=xp.where(is_solved, state.damping, 16 * state.damping),
        has_converged=has_converged,
    )


def _solve_newton_system(
    features: Float[AnyArray, "r n"],
    curvatures: Float[AnyArray, " n"],
    ridge: Float[AnyArray, " r"],
    damping: Float[AnyArray, ""],
    gradient: Float[AnyArray, " r"],
) -> Float[AnyArray, " r"]:
    """Solve (features diag(curvatures) features' + diag(ridge)) x = gradient, with damping."""
    xp = get_array_namespace(features, curvatures)
    if len(features) <= _MAX_FACTORISED_SIZE:
        weighted = features * xp.sqrt(curvatures)[None]
        gram = weighted @ weighted.T
        hessian = gram + xp.diag(ridge + damping * xp.diag(gram))
        return solve_cholesky(compute_cholesky(hessian), gradient)
    diagonal = xp.square(features) @ curvatures
    ridge = ridge + damping * diagonal
    return _run_conjugate_gradients(
        lambda vector: features @ (curvatures * (vector @ features)) + ridge * vector,
        diagonal + ridge,
        gradient,
    )


class _ConjugateGradientState(NamedTuple):
    solution: Float[AnyArray, " r"]
    residual: Float[AnyArray, " r"]
    direction: Float[AnyArray, " r"]


def _run_conjugate_gradients(
    multiply: Callable[[AnyArray], AnyArray],
    diagonal: Float[AnyArray, " r"],
    right_side: Float[AnyArray, " r"],
) -> Float[AnyArray, " r"]:
    """A fixed number of steps with a Jacobi preconditioner.

    SciPy's solver cannot be traced, and JAX's makes an accelerator wait for the host at each step.
    """
    xp = get_array_namespace(diagonal, right_side)
    tiny = float(np.finfo(diagonal.dtype).tiny)

    def take_step(_: Any, state: _ConjugateGradientState) -> _ConjugateGradientState:
        product = multiply(state.direction)
        squared_norm = state.residual @ (state.residual / diagonal) + tiny
        length = squared_norm / (state.direction @ product + tiny)
        residual = state.residual - length * product
        preconditioned = residual / diagonal
        direction = preconditioned + (residual @ preconditioned) / squared_norm * state.direction
        return _ConjugateGradientState(
            state.solution + length * state.direction, residual, direction
        )

    state = _ConjugateGradientState(xp.zeros_like(right_side), right_side, right_side / diagonal)
    return run_loop(xp, take_step, state, _CONJUGATE_GRADIENT_STEPS).solution
