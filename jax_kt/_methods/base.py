"""What a method is, and what it can declare about itself."""

import abc
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._backend.config import BackendConfig
from .._backend.dispatch import run_stage
from .._kernels.base import find_instances
from .._statistics.resampling import enforce_multiplicities
from .._summary.measure import Measure
from .._summary.pool import Summary
from .._summary.summary import SummaryConfig
from .._validation import is_traced, require_indices

# These members bypass `__call__` and `weigh`, or promise more than those two can know.
_SHORTCUTS = (
    "select_points",
    "halve_blocks",
    "summary_config",
    "supports_constraints",
    "is_linear_time",
)


class Selection(NamedTuple):
    indices: Int[Any, " size"]
    """Ascending."""
    weights: Float[Any, " size"] | None = None
    """None if they are equal."""


class BlockLevel(NamedTuple):
    """One level of Compress."""

    block_size: int
    failure_share: float
    """Each block's share of the method's failure probability."""


class Method(eqx.Module):
    """A way to choose a coreset. Subclasses need only `__call__`."""

    def __init_subclass__(cls, **options: Any):
        """A subclass that changes a built-in method must not inherit that method's shortcuts."""
        super().__init_subclass__(**options)

        def find_mro_index(name: str) -> int:
            return next(index for index, base in enumerate(cls.__mro__) if name in vars(base))

        override_index = min(find_mro_index("__call__"), find_mro_index("weigh"))
        for name in _SHORTCUTS:
            if override_index < find_mro_index(name):
                setattr(cls, name, vars(Method)[name])

    @abc.abstractmethod
    def __call__(self, key: PRNGKeyArray, measure: Measure, size: int) -> Int[Array, " size"]:
        """The indices of `size` rows of `measure.points`, in any order. Runs under `jit`."""

    def weigh(self, measure: Measure, indices: Int[Array, " size"]) -> Float[Array, " size"] | None:
        """Weights for the chosen points, summing to 1; None if they are equal."""
        return None

    def check_scale(self, draws: int, size: int) -> None:
        """Raise `ValueError` if the method could not finish on so many points."""

    @property
    def summary_config(self) -> SummaryConfig | None:
        """How chunks and shards are summarised, or None if the method needs the whole sample."""
        return None

    @property
    def supports_constraints(self) -> bool:
        """Whether the method honours `keep=` and `exclude=`."""
        return False

    @property
    def is_linear_time(self) -> bool:
        """Whether the method shortens a long input by itself, and ignores padding."""
        return False

    @property
    def has_distinct_indices(self) -> bool:
        """Whether the method repeats a point only if that outweighs a coreset point."""
        return getattr(self, "unique", True)

    @property
    def has_unequal_weights(self) -> bool:
        return any(method.has_unequal_weights for method in self._get_inner_methods())

    @property
    def needs_stein_kernel(self) -> bool:
        """Whether the method minimises the KSD, rather than the MMD to a debiased sample."""
        return any(method.needs_stein_kernel for method in self._get_inner_methods())

    def select_points(
        self, backend: BackendConfig, *, key: PRNGKeyArray, summary: Summary, size: int
    ) -> Selection:
        """Select from `summary.measure`. This runs in Python, and compiles the method whole."""
        measure = summary.measure.pad_to_bucket() if self.is_linear_time else summary.measure
        selection = run_stage(
            call_method, backend, key=key, measure=measure, method=self, size=size
        )
        # Under `jit` a check would need a callback. There, `Coreset.take` fills such rows with NaN.
        # The check also waits for the device, so built-in methods skip it.
        if not is_traced(selection) and not self._is_built_in():
            name = f"The result of method={type(self).__name__}(...)"
            require_indices(jax.device_get(selection.indices), name, len(measure))
        return selection

    def scale_failure_probability(self, share: ArrayLike) -> "Method":
        """The method with this share of its failure probability, if it has one."""
        return self

    def halve_blocks(
        self,
        key: PRNGKeyArray,
        window: Measure,
        levels: Sequence[BlockLevel],
        level_index: int | Int[Array, ""],
    ) -> Int[Array, " half"]:
        """Distinct indices of half of each block of one level. Each level is compiled."""

        def halve_block(step: tuple[PRNGKeyArray, Array]) -> Array:
            key, indices = step
            size = len(indices) // 2
            half = jnp.sort(self(key, window.select_points(indices), size))
            # A repeat would leave the half short, so it moves on to a neighbour.
            return indices[enforce_multiplicities(half, jnp.ones(len(indices), jnp.int32), size)]

        def halve_level(block_size: int) -> Array:
            blocks = jnp.arange(len(window)).reshape(-1, block_size)
            batch_size = window.backend.tile_area // block_size**2
            steps = jax.random.split(key, len(blocks)), blocks
            halves = lax.map(halve_block, steps, batch_size=batch_size if batch_size > 1 else None)
            return halves.ravel()

        return lax.switch(level_index, [partial(halve_level, level.block_size) for level in levels])

    def _is_built_in(self) -> bool:
        """Whether this package defines the method and all the methods within it."""
        is_own_class = type(self).__module__.startswith("jax_kt.")
        return is_own_class and all(method._is_built_in() for method in self._get_inner_methods())

    def _get_inner_methods(self) -> list["Method"]:
        return find_instances([getattr(self, field.name) for field in fields(self)], Method)


def call_method(
    backend: BackendConfig, key: PRNGKeyArray, measure: Measure, method: Method, size: int
) -> Selection:
    measure = replace(measure, backend=backend)
    indices = jnp.asarray(method(key, measure, size))
    if indices.shape != (size,) or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise ValueError(
            f"method={type(method).__name__}(...) must return size={size} integer indices, but "
            f"returned {indices.dtype} of shape {indices.shape}."
        )
    indices = jnp.sort(indices)
    return Selection(indices, method.weigh(measure, indices))


def check_method(method: Any, name: str) -> Method:
    if not isinstance(method, Method):
        raise TypeError(
            f"{name} must be a Method instance, such as KernelThinning(), got {method!r}."
        )
    return method
