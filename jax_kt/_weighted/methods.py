"""`Recombination` and `RPCholesky`, the methods that return unequal weights."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend.xla_workarounds import make_indices
from .._kernels.base import convert_to_tiled_kernel
from .._linalg.gram_operator import GramOperator
from .._linalg.products import sum_kernel_columns
from .._methods.base import Method
from .._resource_limits import check_dense_size
from .._statistics.resampling import compute_max_multiplicities, enforce_multiplicities
from .._summary.measure import Measure
from .._summary.summary import summarise_measure
from .caratheodory import recombine_points
from .pivots import refine_pivots, sample_pivots
from .solver import solve_optimal_weights

# The pool has at most this many points for each coreset point, or else at most the minimum limit.
_POOL_OVERSAMPLING = 8
_MIN_POOL_LIMIT = 2048
_REFINEMENT_ROUND_COUNT = 8


def compute_optimal_weights(
    measure: Measure, indices: Int[Array, " size"], *, nonnegative: bool
) -> Float[Array, " size"]:
    """The weights for the points at `indices` that minimise their MMD to `measure`."""
    operator = measure.build_operator(convert_to_tiled_kernel(measure.kernel).subtract_constant())
    gram = _require_exact_tiles(operator.select_points(indices)).compute_matrix()
    error = gram.mean(axis=1) - _compute_embedding(operator, indices, measure.masses())
    return solve_optimal_weights(gram, error, nonnegative=nonnegative)


def _require_exact_tiles(operator: GramOperator) -> GramOperator:
    """The operator with a tolerance of 0, as the solver magnifies rounding in the Gram matrix."""
    needs_exact_tiles = jnp.asarray(operator.kernel.estimate_tile_error(operator.features) > 0)
    return eqx.tree_at(lambda each: each.needs_exact_tiles, operator, needs_exact_tiles)


def _compute_embedding(
    operator: GramOperator, indices: Int[Array, " m"], weights: Float[Array, " n"]
) -> Float[Array, " m"]:
    """As `Measure.embedding`, which would compute the operator's features again."""
    all_indices = make_indices(len(operator))
    return sum_kernel_columns(operator, indices, all_indices, weights / weights.sum())


class AbstractWeightedMethod(Method):
    """Halve the sample to a pool, select from it, refine the selection, and optimise weights."""

    nonnegative: ClassVar[bool]
    """Whether the weights are constrained to be non-negative."""

    @abc.abstractmethod
    def select_initial_points(
        self, key: PRNGKeyArray, operator: GramOperator, weights: Float[Array, " n"], size: int
    ) -> Int[Array, " size"]:
        """Indices into the pool, before refinement. The pool's `weights` sum to 1."""

    def __call__(self, key: PRNGKeyArray, measure: Measure, size: int) -> Int[Array, " size"]:
        pool_key, selection_key = jax.random.split(key)
        pool_limit = max(_POOL_OVERSAMPLING * size, _MIN_POOL_LIMIT)
        sample_operator = measure.build_operator()
        pool = summarise_measure(
            measure.backend, pool_key, measure, pool_limit, operator=sample_operator
        )
        operator = sample_operator.select_points(pool.indices)
        initial_indices = self.select_initial_points(
            selection_key, operator, pool.weights / pool.weights.sum(), size
        )
        refined_indices = refine_pivots(
            operator,
            initial_indices,
            target_embedding=_compute_embedding(
                operator, jnp.arange(len(operator)), pool.corrected_weights
            ),
            is_allowed=pool.weights > 0,
            nonnegative=self.nonnegative,
            round_count=_REFINEMENT_ROUND_COUNT,
        )
        # With too few points of positive weight, some must repeat.
        weights = measure.masses()
        has_enough_points = jnp.count_nonzero(weights) >= size
        max_multiplicities = jnp.where(
            has_enough_points, weights > 0, compute_max_multiplicities(weights, size)
        ).astype(jnp.int32)
        indices = jnp.sort(pool.indices[refined_indices])
        return enforce_multiplicities(indices, max_multiplicities, size)

    def weigh(self, measure: Measure, indices: Int[Array, " size"]) -> Float[Array, " size"]:
        return compute_optimal_weights(measure, indices, nonnegative=self.nonnegative)

    @property
    def is_linear_time(self) -> bool:
        return True

    @property
    def has_unequal_weights(self) -> bool:
        return True

    def check_scale(self, draws: int, size: int) -> None:
        check_dense_size(size, f"{type(self).__name__} with size={size:,}")


class Recombination(AbstractWeightedMethod):
    """A coreset with unequal, non-negative weights, by kernel recombination.

    It selects points whose weighted means of `size` - 1 leading kernel features equal the
    sample's, exchanges the least useful points, and then computes the non-negative weights that
    minimise the MMD. Always use `coreset.weights` with the result. The time is linear in the number
    of draws and cubic in `size`, which is at most 16,384.

    The method follows Hayakawa, Oberhauser and Lyons (arXiv 2107.09597).
    """

    nonnegative = True

    def select_initial_points(
        self, key: PRNGKeyArray, operator: GramOperator, weights: Float[Array, " n"], size: int
    ) -> Int[Array, " size"]:
        features = sample_pivots(key, operator, weights, size).coordinates
        # The constant feature preserves the total weight.
        return recombine_points(features.at[-1].set(1).T, weights).indices


class RPCholesky(AbstractWeightedMethod):
    """A coreset with unequal weights that may be negative, by randomly pivoted Cholesky.

    It samples each point in proportion to the kernel variance that the earlier points leave
    unexplained, exchanges the least useful points, and then computes the weights that minimise
    the MMD. Always use `coreset.weights` with the result. The time is linear in the number of draws
    and cubic in `size`, which is at most 16,384.

    The method follows Chen, Epperly, Tropp and Webber (arXiv 2207.06503).
    """

    nonnegative = False

    def select_initial_points(
        self, key: PRNGKeyArray, operator: GramOperator, weights: Float[Array, " n"], size: int
    ) -> Int[Array, " size"]:
        return sample_pivots(key, operator, weights, size).indices
