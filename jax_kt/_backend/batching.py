"""How a selection runs under `vmap`: as a loop on a CPU, and in sub-batches on an accelerator."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import PyTree

from .arrays import plan_tiles

# A program holds about this many copies of its largest array at once.
_LIVE_ARRAY_COUNT = 2


def call_with_bounded_batching(function: Callable[[], PyTree], max_batch_bytes: int) -> PyTree:
    """`function()`, constant under `grad`, and batched under `vmap` only as far as memory allows.

    With `max_batch_bytes` of 0, `vmap` is a loop.
    """
    # A kernel may close over tracers, which must become arguments to be mapped over.
    closed: Any = eqx.filter_closure_convert(function)
    arrays, static = eqx.partition(closed, eqx.is_array)
    leaves, structure = jax.tree.flatten(lax.stop_gradient(arrays))

    def run_single(leaves: list[Any]) -> PyTree:
        return eqx.combine(structure.unflatten(leaves), static)()

    def run_batch(batch_size: int, in_batched: list[Any], leaves: list[Any]) -> tuple[PyTree, Any]:
        (batched_mask,) = in_batched
        max_size = max_batch_bytes // (_LIVE_ARRAY_COUNT * _find_largest_array(closed.jaxpr))
        _, sub_batch_size = plan_tiles(batch_size, max_size)

        # An outer `vmap` would multiply the memory, so it is a loop.
        @jax.custom_batching.sequential_vmap
        def map_sub_batches(leaves: list[Any]) -> PyTree:
            batched, shared = eqx.partition(leaves, batched_mask)
            return lax.map(
                lambda item: run_single(eqx.combine(item, shared)),
                batched,
                batch_size=sub_batch_size if sub_batch_size > 1 else None,
            )

        outputs = map_sub_batches(leaves)
        return outputs, jax.tree.map(lambda _: True, outputs)

    run = jax.custom_batching.custom_vmap(run_single)
    run.def_vmap(run_batch)
    return run(leaves)


def _find_largest_array(program: Jaxpr) -> int:
    """In bytes, among the arrays that outlive a fusion: the results of products and loops."""
    largest = 1
    for equation in program.eqns:
        inner_programs = list(jaxprs_in_params(equation.params))
        sizes = [_find_largest_array(inner) for inner in inner_programs]
        if inner_programs or equation.primitive.name == "dot_general":
            values: list[Any] = [variable.aval for variable in equation.outvars]
            sizes += [4 * math.prod(getattr(value, "shape", ())) for value in values]
        largest = max([largest, *sizes])
    return largest
