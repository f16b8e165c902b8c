"""Compile a function once for each signature, and keep only the programs last used."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax

from .._resource_limits import get_default_device
from .._validation import is_traced
from . import executable_cache
from .interrupts import run_until_interrupted

P = ParamSpec("P")
T = TypeVar("T")

# On a CPU, a program holds up to 1,500 memory maps. Linux kills a process at 65,530.
MAX_PROGRAM_COUNT = 32
# A GPU's compiler would time rival routines, which is slow and picks differently in each process.
COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# jax 0.10 still has XLA's older CPU code generator. It takes 40% less time and its code is as fast,
# but some deep fusions take it forever. So it serves only programs whose structure never varies.
_FIXED_STRUCTURE_OPTIONS = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)


class _Signature(NamedTuple):
    structure: Any
    constants: tuple
    """The leaves of the arguments, with `...` for each array."""
    types: tuple
    placements: tuple
    """The sharding of each array that is pinned to devices."""
    settings: tuple
    """JAX's configuration, any of which may change a program."""
    standalone: bool
    """Whether the call is outside every transformation and mesh."""


def jit_with_cache(
    function: Callable[P, T], *, has_fixed_structure: bool = False
) -> Callable[P, T]:
    """As `equinox.filter_jit`, for a function of this package with positional arguments.

    A function `has_fixed_structure` if its arguments change only the shapes in its program.
    """

    @wraps(function)
    def call_compiled(*arguments: Any) -> T:
        leaves, structure = jax.tree.flatten(arguments)
        arrays, constants = _partition_arrays(tuple(leaves))
        settings = jax.config.values
        staged = is_traced(arrays) or settings["jax_disable_jit"]
        signature = _Signature(
            structure,
            constants,
            tuple(map(jax.typeof, arrays)),
            tuple(None if staged else _get_placement(array) for array in arrays),
            tuple(settings.items()),
            not staged and jax.sharding.get_abstract_mesh().empty,
        )
        outputs, static_output = _get_program(function, signature, has_fixed_structure)(arrays)
        return _combine_arrays(static_output.tree, outputs)

    return call_compiled  # pyright: ignore[reportReturnType]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _StaticOutput:
    """A result less its arrays. Unlike its tree structure, this survives pickling."""

    tree: Any


def _partition_arrays(tree: Any) -> tuple[list, Any]:
    """The arrays, and the tree with `...` in their positions."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)]
    return arrays, jax.tree.map(lambda leaf: ... if eqx.is_array(leaf) else leaf, tree)


def _combine_arrays(tree: Any, arrays: list) -> Any:
    array_iterator = iter(arrays)
    return jax.tree.map(lambda leaf: next(array_iterator) if leaf is ... else leaf, tree)


@lru_cache(MAX_PROGRAM_COUNT)
def _get_program(
    function: Callable, signature: _Signature, has_fixed_structure: bool
) -> Callable[[list], tuple[list, _StaticOutput]]:
    """JAX frees a program when its function goes, so each gets a function of its own."""

    def run_jax_kt(arrays: list) -> tuple[list, _StaticOutput]:
        leaves = _combine_arrays(signature.constants, arrays)
        # Accelerators would round the matrix products in a user's kernel to TF32 or bfloat16.
        with jax.default_matmul_precision("highest"):
            outputs, static_tree = _partition_arrays(
                function(*jax.tree.unflatten(signature.structure, leaves))
            )
        return outputs, _StaticOutput(static_tree)

    jitted = jax.jit(run_jax_kt)
    devices = {device for each in signature.placements if each for device in each.device_set}
    if not signature.standalone or len(devices) > 1:
        return jitted
    device = devices.pop() if devices else get_default_device()
    shapes = [
        jax.ShapeDtypeStruct(
            array_type.shape, array_type.dtype, sharding=placement, weak_type=array_type.weak_type
        )
        for array_type, placement in zip(signature.types, signature.placements, strict=True)
    ]
    code = signature.structure, signature.constants
    cache_key = executable_cache.compute_cache_key(
        code, (function.__qualname__, shapes, signature.settings), device
    )
    if cache_key and (program := executable_cache.load_program(cache_key, device)):
        return program
    traced = jitted.trace(shapes)
    # A user's kernel may close over tracers. They become inputs, which only `jit` can supply.
    if len(traced.jaxpr.in_avals) > len(shapes):
        return jitted
    program = traced.lower().compile(
        COMPILER_OPTIONS | (_FIXED_STRUCTURE_OPTIONS if has_fixed_structure else {})
    )
    # A callback is an address in this process, and so cannot be stored.
    if traced.jaxpr.effects:
        return partial(run_until_interrupted, program)
    if cache_key:
        executable_cache.save_program(cache_key, program)
    return program


def _get_placement(array: Any) -> Any:
    return array.sharding if isinstance(array, jax.Array) and array.committed else None
