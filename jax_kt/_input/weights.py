"""Read and normalise a sample's weights, and replace them in the rows that a coreset takes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from .._backend.arrays import AnyArray, get_array_namespace
from .._validation import DeferredChecks, is_traced, require, require_each
from .columns import format_keys
from .schema import Schema, VariableSpec
from .table import Table
from .weight_names import (
    has_log_word,
    has_weight_word,
    is_log_weight_name,
    is_reserved_weight_name,
    is_weight_name,
)


class WeightRange(NamedTuple):
    """The weights that a function accepts."""

    allows_negative: bool = False
    allows_all_zero: bool = False


NONNEGATIVE_WEIGHTS = WeightRange()
SIGNED_WEIGHTS = WeightRange(allows_negative=True)
BATCH_WEIGHTS = WeightRange(allows_all_zero=True)


class NormalisedWeights(NamedTuple):
    values: Float[AnyArray, " n"]
    """Scaled so that the maximum is 1."""
    log2_unit: Any
    """The base-2 logarithm of the maximum before scaling."""
    deferred_checks: DeferredChecks


def has_log_scale(variable: VariableSpec, label: str) -> bool:
    """Whether the variable that holds a container's weights holds their natural logarithms."""
    if is_log_weight_name(variable.name):
        return True
    if has_log_word(variable.name):
        raise ValueError(
            f"weights={variable.key!r} names a column of {label} that may hold logarithms, but not "
            "clearly natural logarithms of weights. Rename it to 'log_weight' if it does. "
            "Otherwise pass the weights as an array, and list the other columns as variables=."
        )
    return False


def normalise_weights(column: Table, is_log: bool, weight_range: WeightRange) -> NormalisedWeights:
    title = column.titles[0]
    if column.widths != [1]:
        raise ValueError(
            f"{title} must hold one number for each of the {column.draws} draws, but holds "
            f"{column.dimension}."
        )
    dtype = jax.dtypes.canonicalize_dtype(float)
    xp = get_array_namespace(*column.leaves)
    values = column.load_leaves().leaves[0][:, 0].astype(float if xp is np else dtype)
    log2_unit = 0.0
    if is_log:
        max_log = xp.where(xp.isfinite(values), values, -xp.inf).max()
        max_log = xp.where(xp.isfinite(max_log), max_log, 0)
        values = xp.exp(values - max_log)
        log2_unit = max_log / math.log(2)
    deferred_checks = column._replace(leaves=[values[:, None]]).require_finite()
    if not weight_range.allows_negative:
        advice = "For log weights, pass exp(log_w - log_w.max())."
        deferred_checks += require_each(
            values >= 0, values, f"{title} must not be negative", advice
        )
    # No result depends on the scale, and its derivative could overflow.
    scale = abs(lax.stop_gradient(values) if is_traced(values) else values).max()
    if not weight_range.allows_all_zero:
        deferred_checks += require(scale > 0, f"{title} must not all be zero.")
    scale = xp.where(scale > 0, scale, 1)
    # XLA divides by multiplying with a reciprocal, which vanishes for the largest numbers.
    prescale = xp.where(scale > 2.0**100, 2.0**-32, 1)
    values = values * prescale / (scale * prescale)
    if weight_range.allows_negative:
        total = values.sum()
        rule = f"{title} must have a positive sum"
        deferred_checks += require_each(total > 0, total * scale, rule)
    return NormalisedWeights(values.astype(dtype), log2_unit + xp.log2(scale), deferred_checks)


def require_no_weight_columns(table: Table, known_keys: list[str]) -> DeferredChecks:
    """Reject a variable that was selected by default, and whose name and values suit weights."""
    deferred_checks = []
    for variable, leaf in zip(table.names.variables, table.leaves, strict=True):
        is_scalar = variable.column_count == 1 and variable.levels is None
        if not (is_scalar and is_weight_name(variable.name)) or variable.key in known_keys:
            continue
        message = (
            f"{table.label} has a column {variable.key!r}, which looks like weights. If it is, "
            f'pass weights="{variable.key}". If it is a parameter, pass '
            f"variables=[{format_keys(list(table.names.variables))}]. To ignore it, leave it out "
            "of that list."
        )
        if has_log_word(variable.name):
            raise ValueError(message)
        values = leaf if isinstance(leaf, jax.Array) else leaf[:]
        deferred_checks += require((values < 0).any() | (values == 0).all(), message)
    return deferred_checks


class WeightReplacement(NamedTuple):
    """The weights of a sample and of its coreset, and the variables that were used."""

    schema: Schema | None
    sample_weights: Float[AnyArray, "*batch n"] | None
    indices: Int[AnyArray, "*batch size"]
    coreset_weights: Float[AnyArray, "*batch size"]

    def get_new_values(self, variable: VariableSpec, get_values: Callable[[], Any]) -> Any:
        """The coreset's weights if `variable` holds the sample's, else None.

        `get_values` returns the variable's own values at `indices`.
        """
        schema = self.schema
        if schema and variable.key in schema.variable_keys:
            return None
        if is_reserved_weight_name(variable.name) or (schema and schema.weights == variable.key):
            return self._convert_coreset_weights(variable)
        if self.sample_weights is None or not has_weight_word(variable.name):
            return None
        values = get_values()
        is_numeric = jnp.issubdtype(values.dtype, jnp.number)
        if not is_numeric or np.shape(values) != np.shape(self.indices):
            return None
        is_match = self._is_proportional(variable, values)
        new_values = self._convert_coreset_weights(variable)
        if isinstance(is_match, jax.Array):
            return jnp.where(is_match, new_values, values)
        return new_values if is_match else None

    def _convert_coreset_weights(self, variable: VariableSpec) -> Any:
        xp = jnp if is_traced((self.sample_weights, self.coreset_weights)) else np
        weights = xp.asarray(self.coreset_weights)
        with np.errstate(divide="ignore", invalid="ignore"):
            return xp.log(weights) if is_log_weight_name(variable.name) else weights

    def _is_proportional(self, variable: VariableSpec, values: Any) -> Any:
        """Whether `values` are the sample's weights, which were then passed as an array."""
        xp: Any = jnp if is_traced((self.sample_weights, self.coreset_weights, values)) else np
        values = xp.asarray(values)
        expected = xp.take_along_axis(xp.asarray(self.sample_weights), xp.asarray(self.indices), -1)
        with np.errstate(divide="ignore", invalid="ignore"):
            if is_log_weight_name(variable.name):
                actual = xp.exp(values - values.max())
            else:
                actual = values / values.max()
            return xp.allclose(actual, expected / expected.max(), rtol=1e-3, atol=1e-6)
