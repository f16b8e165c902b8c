"""Weighted subsets of some points, and halving them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._backend.arrays import get_array_namespace, get_value_dtype
from .._backend.config import BackendConfig
from .._backend.floats import get_safe_denominator
from .._backend.xla_workarounds import make_indices
from .._halving.levels import halve_repeatedly
from .._linalg.gram_operator import GramOperator
from .._statistics.resampling import Slots
from .._validation import is_traced
from .measure import Measure


class WeightedSubset(NamedTuple):
    indices: Int[Any, "*parts n"]
    weights: Float[Any, "*parts n"]
    """Non-negative: how much of the input each point replaces. Zero marks padding."""
    corrected_weights: Float[Any, "*parts n"]
    """The same with signed corrections, which give a more accurate mean embedding."""

    @staticmethod
    def from_measure(measure: Measure) -> "WeightedSubset":
        """All the points of a measure, in order."""
        dtype = get_value_dtype(measure.points)
        weights = measure.masses() if measure.weights is None else measure.weights.astype(dtype)
        corrected = measure.corrected_weights
        corrected = weights if corrected is None else corrected.astype(dtype)
        length = len(weights)
        indices = make_indices(length) if is_traced(weights) else np.arange(length, dtype=np.int32)
        return WeightedSubset(indices, weights, corrected)

    def select_entries(self, positions: Any) -> "WeightedSubset":
        return WeightedSubset(*(field[positions] for field in self))

    def scale_to_total(self, total: ArrayLike) -> "WeightedSubset":
        factor = total / self.weights.sum()
        return WeightedSubset(self.indices, self.weights * factor, self.corrected_weights * factor)

    def pad_to_multiple(self, multiple: int) -> "WeightedSubset":
        xp = get_array_namespace(*self)
        return WeightedSubset(*(xp.pad(field, (0, -len(field) % multiple)) for field in self))


def make_fixed_permutation(length: int) -> Int[np.ndarray, " length"]:
    """Landmarks and swap candidates come from ranges of a subset, so each must be typical of it."""
    return np.random.default_rng(0).permutation(length).astype(np.int32)


def arrange_for_halving(
    subset: WeightedSubset,
    *,
    block_size: int,
    level_count: int,
    has_even_weights: bool,
    backend: BackendConfig,
) -> Slots:
    """The points in whole blocks, in an order in which heavy ones meet only light ones."""
    xp = get_array_namespace(*subset)
    if has_even_weights:
        padded = subset.pad_to_multiple(block_size << level_count)
        return Slots(padded.indices, padded.weights)
    order = backend.sort_indices_descending(subset.weights)
    padded = subset.select_entries(order).pad_to_multiple(block_size << level_count)

    def interleave_strata(values: Any) -> Any:
        """Each row is a stratum of weight, odd rows are reversed, and each column is merged."""
        rows = values.reshape(1 << level_count, -1)
        # Written as an update, the reversal runs in place in jax 0.11 and overwrites its own input.
        is_odd = np.arange(len(rows))[:, None] % 2 == 1
        return xp.where(is_odd, rows[:, ::-1], rows).T.ravel()

    return Slots(interleave_strata(padded.indices), interleave_strata(padded.weights))


def halve_slots(
    key: PRNGKeyArray, operator: GramOperator, slots: Slots, *, block_size: int, level_count: int
) -> Slots:
    """Kernel halving of the result of `arrange_for_halving`."""
    if level_count == 0:
        return Slots(jnp.asarray(slots.indices), jnp.asarray(slots.weights))
    # Halving squares weights, which must neither overflow nor vanish.
    unit = get_safe_denominator(slots.weights.max())
    halved = halve_repeatedly(
        operator.compute_submatrix,
        Slots(slots.indices, slots.weights / unit),
        jax.random.uniform(key, slots.weights.shape, operator.dtype),
        block_size=block_size,
        level_count=level_count,
        backend=operator.backend,
        dimension=operator.dimension,
    )
    return Slots(halved.indices, halved.weights * unit)


def subtract_slots(target_weights: Float[Array, " n"], slots: Slots) -> Float[Array, " n"]:
    """Signed weights on all the points that give the error of `slots`."""
    return jnp.asarray(target_weights).at[slots.indices].add(-slots.weights)
