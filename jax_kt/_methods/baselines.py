"""Methods that use no randomness: standard thinning, herding and Stein thinning."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend.xla_workarounds import find_first_index, make_indices
from .._linalg.gram_operator import GramOperator
from .._resource_limits import check_evaluation_count, check_quadratic
from .._statistics.resampling import compute_max_multiplicities, select_evenly_spaced
from .._summary.measure import Measure
from .base import Method


class StandardThinning(Method):
    """Evenly spaced draws, ending with the last one. Ignores the key and the kernel."""

    def __call__(self, key: PRNGKeyArray, measure: Measure, size: int) -> Int[Array, " size"]:
        indices = select_evenly_spaced(len(measure), measure.weights, size, measure.sample_shape)
        return jnp.asarray(indices)


class Herding(Method):
    """Add the point that lowers the MMD most, `size` times. Takes O(n^2) time; ignores the key.

    Args:
        unique: Whether the indices are distinct. As published, herding may repeat one.
    """

    unique: bool

    def __init__(self, *, unique: bool = True):
        self.unique = unique

    def __call__(self, key: PRNGKeyArray, measure: Measure, size: int) -> Int[Array, " size"]:
        target = measure.embedding(make_indices(len(measure)))
        return _select_greedily(
            measure.build_operator(),
            target,
            compute_max_multiplicities(measure.masses(), size, self.unique),
            size,
        )

    def check_scale(self, draws: int, size: int) -> None:
        check_quadratic(draws, "Herding")


class SteinThinning(Method):
    """Add the point that lowers the KSD most, `size` times. Needs `scores=`; ignores the key.

    This is the method of Riabiz and others (arXiv 2005.03952), as published. It shrinks the
    spread, more so in more dimensions, and it gets the masses of separate modes wrong: 0.5 for
    a true 0.2, say. The default method with `scores=` does neither.

    Args:
        unique: Whether the indices are distinct. As published, it may repeat one.
    """

    unique: bool

    def __init__(self, *, unique: bool = True):
        self.unique = unique

    def __call__(self, key: PRNGKeyArray, measure: Measure, size: int) -> Int[Array, " size"]:
        weights = measure.masses()
        max_multiplicities = compute_max_multiplicities(weights, size, self.unique)
        return _select_greedily(
            measure.build_operator(), jnp.zeros_like(weights), max_multiplicities, size
        )

    @property
    def needs_stein_kernel(self) -> bool:
        return True

    def check_scale(self, draws: int, size: int) -> None:
        task = f"SteinThinning of {draws:,} draws to {size:,}"
        check_evaluation_count(draws * size, task, "The default method takes linear time.")


class _GreedyState(NamedTuple):
    marginal_costs: Float[Array, " n"]
    remaining_multiplicities: Int[Array, " n"]


def _select_greedily(
    operator: GramOperator,
    embedding: Float[Array, " n"],
    max_multiplicities: Int[Array, " n"],
    size: int,
) -> Int[Array, " size"]:
    """Points in the order selected. `embedding` is the target's mean kernel at each point."""
    columns = operator.gather_columns(make_indices(len(operator)))

    def add_point(state: _GreedyState, _: None) -> tuple[_GreedyState, Array]:
        operator.backend.report_progress("choosing", size)
        best = find_first_index(state.marginal_costs, state.marginal_costs.min())
        remaining = state.remaining_multiplicities.at[best].add(-1)
        costs = state.marginal_costs + (operator.compute_rows(best[None], columns)[0] - embedding)
        costs = costs.at[best].add(jnp.where(remaining[best] > 0, 0, jnp.inf))
        return _GreedyState(costs, remaining), best

    costs = jnp.where(max_multiplicities > 0, operator.compute_diagonal() / 2 - embedding, jnp.inf)
    _, indices = lax.scan(add_point, _GreedyState(costs, max_multiplicities), length=size)
    return indices
