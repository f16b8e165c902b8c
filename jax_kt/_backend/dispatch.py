"""Run a function on the device that holds its arrays, with that platform's `BackendConfig`.

Each function that is run here takes the configuration as its first argument.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax import lax
from jaxtyping import PyTree

from .._resource_limits import get_default_device
from .._validation import is_traced
from .batching import call_with_bounded_batching
from .compilation import jit_with_cache
from .config import ACCELERATOR, CPU, BackendConfig
from .metadata import remove_kernel_metadata
from .progress import count_operations

T = TypeVar("T")
# A laptop takes about ten seconds for this many operations.
_LONG_OPERATION_COUNT = 3e11


def run_compiled(
    function: Callable[..., T], /, *arguments: Any, progress: bool = False, **keywords: Any
) -> T:
    """Run `function` as one program, which is compiled once for each set of shapes."""
    call = _bind_arguments(function, arguments, keywords)
    if is_traced(call):
        return _run_on_any_platform(call, progress, True)
    return _run_program(call, _select_backend(call, progress))


def run_nondifferentiable(
    function: Callable[..., T], /, *arguments: Any, progress: bool = False, **keywords: Any
) -> T:
    """As `run_compiled`, for a choice of points: constant under `grad`, and of bounded memory under
    `vmap`.
    """
    call = _bind_arguments(function, arguments, keywords)
    if is_traced(call):
        return _run_on_any_platform(call, progress, False)
    return _run_program(call, _select_backend(call, progress))


def run_in_stages(function: Callable[..., T], /, *, progress: bool = False, **keywords: Any) -> T:
    """As `run_nondifferentiable`, for a function that does its heavy work through `run_stage`.

    On concrete input the function itself runs in Python. Each stage is then a small program that
    many calls share, and the steps between the stages run in NumPy and compile nothing.
    """
    if is_traced(keywords):
        return run_nondifferentiable(function, progress=progress, **keywords)
    return function(_select_backend(keywords, progress), **keywords)


def run_stage(
    function: Callable[..., T],
    backend: BackendConfig,
    /,
    *,
    has_fixed_structure: bool = False,
    **keywords: Any,
) -> T:
    """A program of its own on concrete input, and otherwise part of the caller's.

    `has_fixed_structure` is as for `jit_with_cache`.
    """
    if is_traced(keywords):
        return function(backend, **keywords)
    run = _run_fixed_program if has_fixed_structure else _run_program
    return run(_bind_arguments(function, (), keywords), backend)


def get_device(arrays: PyTree) -> Any:
    """A device that the arrays are pinned to, or None if they go to the default one."""
    for leaf in jax.tree.leaves(arrays):
        if isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.committed:
            return next(iter(leaf.sharding.addressable_devices))
    return None


class _Call(eqx.Module):
    """A function and all its arguments but the backend."""

    function: Callable[..., Any] = eqx.field(static=True)
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, backend: BackendConfig) -> Any:
        return self.function(backend, *self.arguments, **self.keywords)


def _bind_arguments(function: Callable, arguments: tuple, keywords: dict[str, Any]) -> _Call:
    return _Call(function, *remove_kernel_metadata((arguments, keywords)))


def _select_backend(arrays: PyTree, progress: bool) -> BackendConfig:
    device = get_device(arrays) or get_default_device()
    return replace(CPU if device.platform == "cpu" else ACCELERATOR, progress=progress)


def _call_with_backend(call: _Call, backend: BackendConfig) -> Any:
    """Callbacks cost time and keep a program off the disk, so only long ones get them unasked."""
    jitted = jax.jit(lambda: call(backend), inline=True)
    if backend.is_accelerator or count_operations(jitted.trace().jaxpr) < _LONG_OPERATION_COUNT:
        return jitted()
    return call(replace(backend, is_interruptible=True))


_run_program = jit_with_cache(_call_with_backend)
_run_fixed_program = jit_with_cache(_call_with_backend, has_fixed_structure=True)


@jit_with_cache
def _run_on_any_platform(call: _Call, progress: bool, is_differentiable: bool) -> Any:
    """The platform is known only when the caller's program is lowered."""

    def run_with(backend: BackendConfig) -> Any:
        run = partial(call, replace(backend, progress=progress))
        return (
            run() if is_differentiable else call_with_bounded_batching(run, backend.max_batch_bytes)
        )

    return lax.platform_dependent(
        cpu=partial(run_with, CPU), default=partial(run_with, ACCELERATOR)
    )
