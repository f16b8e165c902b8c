"""Checks of arguments and of limits: raised at once on concrete values, deferred on traced ones."""

import numbers
import operator
import reprlib
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, PyTree

T = TypeVar("T")
# Checks on traced values: whether each failed, which is known only at run time, and its message.
DeferredChecks = list[tuple[Bool[Array, ""], str]]
_PLAIN_TYPES = (numbers.Number, str, list, tuple, set, type(None))


def format_value(value: Any) -> str:
    """A short description for an error message: an array's dtype and shape, or else its repr."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array of dtype {value.dtype} and shape {value.shape}"
    return reprlib.repr(value) if isinstance(value, _PLAIN_TYPES) else f"a {type(value).__name__}"


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def require(condition: Any, message: str) -> DeferredChecks:
    """Raise unless every element of `condition` is true; if it is traced, defer that."""
    if is_traced(condition):
        return [(~jnp.all(condition), message)]
    if not condition.all():
        raise ValueError(message)
    return []


def require_each(is_valid: Any, values: Any, rule: str, advice: str = "") -> DeferredChecks:
    """As `require`, with the first invalid one of `values` in the message if it is concrete."""
    if not is_traced((is_valid, values)) and not is_valid.all():
        rule += f", got {np.asarray(values)[~np.asarray(is_valid)][0]!s}"
    return require(is_valid, f"{rule}. {advice}".rstrip())


def require_indices(indices: Any, name: str, draw_count: int) -> DeferredChecks:
    is_in_range = (indices >= 0) & (indices < draw_count)
    return require_each(is_in_range, indices, f"{name} must be indices from 0 to {draw_count - 1}")


def require_positive(value: Any, name: str) -> DeferredChecks:
    message = f"{name} must be positive and finite"
    if not is_traced(value):
        value = np.asarray(value)
        message += f", but is {value} in {value.dtype}"
        # JAX flushes subnormal numbers to zero.
        value = np.where(value < np.finfo(value.dtype).tiny, 0, value)
    return require((value > 0) & (value < np.inf), message + ".")


def raise_at_run_time(result: T, deferred_checks: DeferredChecks) -> T:
    for failed, message in deferred_checks:
        result = eqx.error_if(result, failed, message)
    return result


def check_key(key: Any) -> None:
    if isinstance(key, jax.Array | np.ndarray):
        is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        is_raw = not is_typed and key.dtype == np.uint32 and key.shape == (2,)
        if is_raw or (is_typed and key.shape == ()):
            return
        if is_typed:
            raise TypeError(
                f"key must be one PRNG key, got keys of shape {key.shape}. "
                "Use jax.vmap to run once for each key."
            )
    raise TypeError(
        "key, the first argument, must be a JAX PRNG key such as jax.random.key(0), "
        f"got {format_value(key)}. The samples come after the key."
    )


def check_integer(value: Any, name: str, minimum: int) -> int:
    if is_traced(value):
        raise TypeError(
            f"{name} sets array shapes, so it must be static under jax.jit, but is traced."
        )
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    value = operator.index(value)
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return value


def check_size(size: Any, draw_count: int) -> int:
    size = check_integer(size, "size", 1)
    if size > draw_count:
        raise ValueError(f"size is {size}, but there are only {draw_count} samples.")
    return size


def check_number(value: Any, name: str, above: float, maximum: float) -> float:
    if is_traced(value):
        raise TypeError(f"{name} must be static under jax.jit, but is traced.")
    if np.ndim(value) or not (above < float(value) <= maximum and np.isfinite(value)):
        raise ValueError(f"{name} must be a number in ({above:g}, {maximum:g}], got {value!r}.")
    return float(value)


def check_delta(delta: Any) -> float:
    if not isinstance(delta, numbers.Real) or not 0 < float(delta) <= 1:
        raise ValueError(f"delta is a failure probability in (0, 1], got {delta!r}.")
    return float(delta)
