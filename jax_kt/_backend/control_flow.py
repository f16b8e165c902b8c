"""Loops and indexed updates that run in Python on NumPy arrays, and are traced on JAX arrays.

Each loop takes the array namespace `xp`, because its body may close over traced values even if
its initial state holds none.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jaxtyping import PyTree

from .._validation import is_traced
from .arrays import AnyArray, get_array_namespace

State = TypeVar("State")


def run_loop(xp: Any, step: Callable[[Any, State], State], state: State, step_count: int) -> State:
    """Apply `state = step(index, state)` for each index below `step_count`."""
    if xp is not np:
        return lax.fori_loop(0, step_count, step, state)
    for index in range(step_count):
        state = step(index, state)
    return state


def run_until_done(
    xp: Any,
    step: Callable[[State], State],
    state: State,
    *,
    is_done: Callable[[State], Any],
    max_step_count: int,
    static_trip_count: bool = False,
) -> State:
    """Apply `state = step(state)` until `is_done(state)`, at most `max_step_count` times.

    With `static_trip_count`, a traced loop runs every step and discards those after the last one
    needed. The result is the same, and an accelerator does not wait for the host at each step.
    """
    if xp is np:
        for _ in range(max_step_count):
            if is_done(state):
                break
            state = step(state)
        return state

    def step_unless_done(_: Any, state: State) -> State:
        done = is_done(state)
        return jax.tree.map(lambda old, new: xp.where(done, old, new), state, step(state))

    if static_trip_count:
        return lax.fori_loop(0, max_step_count, step_unless_done, state)
    _, state = lax.while_loop(
        lambda carry: (carry[0] < max_step_count) & ~is_done(carry[1]),
        lambda carry: (carry[0] + 1, step(carry[1])),
        (0, state),
    )
    return state


def map_leading_axis(xp: Any, function: Callable[[Any], PyTree], items: PyTree) -> PyTree:
    """Apply `function` to each slice of the leaves of `items` in turn, and stack the results."""
    if xp is not np:
        return lax.map(function, items)
    leaves, structure = jax.tree.flatten(items)
    results = [function(structure.unflatten(slices)) for slices in zip(*leaves, strict=True)]
    return jax.tree.map(lambda *parts: np.stack(parts), *results)


def is_statically_false(condition: Any) -> bool:
    """Whether `condition` is concrete and false, so that dependent work can be skipped."""
    return not is_traced(condition) and not condition


def set_at(array: AnyArray, index: Any, values: Any) -> AnyArray:
    """A copy of `array` with `values` at `index`."""
    xp = get_array_namespace(array, values, *jax.tree.leaves(index))
    if xp is not np:
        return xp.asarray(array).at[index].set(values)
    result = np.array(array)
    result[index] = values
    return result
