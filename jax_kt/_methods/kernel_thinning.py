"""Kernel thinning (Dwivedi and Mackey, arXiv 2105.05842 and 2110.01593)."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._backend.xla_workarounds import make_indices
from .._halving.swap import run_kt_swap
from .._halving.tiled import Halves, halve_blocks
from .._kernels.base import Kernel, KernelLike, convert_to_kernel
from .._linalg.gram_operator import GramOperator
from .._resource_limits import check_quadratic
from .._statistics.resampling import (
    Slots,
    compute_max_multiplicities,
    count_halving_levels,
    enforce_multiplicities,
    resample_to_slots,
    select_evenly_spaced,
)
from .._summary.measure import Measure
from .._validation import check_delta
from .base import BlockLevel, Method


class KernelThinning(Method):
    """KT-split, then KT-swap. Takes O(n^2) time and O(n d) memory.

    Args:
        split_kernel: The kernel for KT-split; by default the target kernel.
        delta: The probability that KT-split's error bound fails.
        unique: Whether the indices are distinct. As published, KT-swap may repeat one.
    """

    split_kernel: Kernel | None
    delta: float
    unique: bool

    def __init__(
        self, split_kernel: KernelLike | None = None, delta: float = 0.5, *, unique: bool = True
    ):
        self.split_kernel = None if split_kernel is None else convert_to_kernel(split_kernel)
        self.delta = check_delta(delta)
        self.unique = unique

    def __call__(self, key: PRNGKeyArray, measure: Measure, size: int) -> Int[Array, " size"]:
        return self._thin_lanes(key, measure, size, Lanes())[0]

    def check_scale(self, draws: int, size: int) -> None:
        check_quadratic(draws, "KernelThinning")

    def scale_failure_probability(self, share: ArrayLike) -> "KernelThinning":
        return eqx.tree_at(lambda method: method.delta, self, self.delta * share)

    def halve_blocks(
        self,
        key: PRNGKeyArray,
        window: Measure,
        levels: Sequence[BlockLevel],
        level_index: int | Int[Array, ""],
    ) -> Int[Array, " half"]:
        """One compiled copy serves all levels, as a block is a traced number of lanes."""
        share = jnp.asarray([level.failure_share for level in levels])[level_index]
        lane_width = levels[0].block_size
        lanes = Lanes(total=len(window) // lane_width, per_block=1 << level_index)
        method = self.scale_failure_probability(share)
        return method._thin_lanes(key, window, lane_width // 2, lanes).ravel()

    def _thin_lanes(
        self, key: PRNGKeyArray, measure: Measure, size: int, lanes: "Lanes"
    ) -> Int[Array, "lanes size"]:
        """`size` points of each lane."""
        operator = measure.build_operator()
        weights = measure.masses()
        split_operator = operator
        if self.split_kernel is not None:
            split_operator = measure.build_operator(self.split_kernel)
        split = run_kt_split(key, split_operator, measure.weights, size, self.delta, lanes)
        standard = select_evenly_spaced(
            len(measure), measure.weights, lanes.total * size, measure.sample_shape
        ).reshape(1, lanes.total, size)
        if split.errors is None or (lanes.total == 1 and measure.sample_shape):
            candidates = jnp.vstack([standard, split.candidates])
            return run_kt_swap(operator, weights, candidates, unique=self.unique)

        # Two halves have one MMD, so the kept one suffices, and halving knows its error.
        kept = split.candidates[:1]
        errors = split.errors
        if self.split_kernel is not None:
            # Uniforms of -1 and 2 force `halve_blocks` to reproduce `kept`, which gives its errors
            # under `measure.kernel`.
            uniforms = jnp.where(kept[0] == standard[0], -1, 2).astype(operator.dtype)
            errors = halve_blocks(
                operator,
                make_indices(len(measure)).reshape(lanes.total, -1),
                weights.reshape(lanes.total, -1),
                uniforms,
                self.delta,
                lanes.per_block,
            ).errors
        return run_kt_swap(
            operator,
            weights,
            jnp.vstack([kept, standard]),
            unique=self.unique,
            errors=errors / 2,
            lanes_per_block=lanes.per_block,
        )


class Lanes(NamedTuple):
    """Equal ranges of the points. Compress thins each block of `per_block` lanes by itself."""

    total: int = 1
    per_block: int | Int[Array, ""] = 1


class SplitResult(NamedTuple):
    candidates: Int[Array, "candidates lanes size"]
    errors: Float[Array, "2 lanes width"] | None
    """Those of `Halves`, whenever one halving of unweighted points sufficed."""


def run_kt_split(
    key: PRNGKeyArray,
    operator: GramOperator,
    weights: Float[Array, " n"] | None,
    size: int,
    delta: ArrayLike,
    lanes: Lanes,
) -> SplitResult:
    """2^m candidate coresets, each ascending, for the least m with size 2^m >= n.

    Several `lanes` must each hold 2 `size` unweighted points.
    """
    level_count = max(count_halving_levels(len(operator) // lanes.total, size), 1)
    slot_count = lanes.total * size << level_count
    width = 2 * size
    uniforms = jax.random.uniform(key, (level_count * slot_count // 2 + 1,), operator.dtype)
    level_uniforms = uniforms[:-1].reshape(level_count, -1, size)
    positions = jnp.arange(slot_count, dtype=jnp.int32)
    ones = jnp.ones(len(operator), operator.dtype)

    def halve_level(level: int | Array, slots: Slots) -> Halves:
        lanes_per_block = lanes.per_block << (level_count - 1 - level)
        return halve_blocks(
            operator,
            slots.indices.reshape(-1, width),
            slots.weights.reshape(-1, width),
            level_uniforms[level],
            delta / (level_count * width * lanes_per_block),
            lanes_per_block,
        )

    if weights is None and len(operator) == lanes.total * width:
        halves = halve_level(0, Slots(positions, ones))
        return SplitResult(jnp.stack([halves.kept, halves.rejected]), halves.errors)

    def split_level(level: Array, slots: Slots) -> Slots:
        """Each block becomes its kept half followed by its rejected half."""
        operator.backend.report_progress("splitting", level_count)
        halves = halve_level(level, slots)
        half_size = size << (level_count - 1 - level)
        block, offset = jnp.divmod(positions, 2 * half_size)
        is_rejected, pair = jnp.divmod(offset, half_size)
        pair += block * half_size
        indices = jnp.stack([halves.kept.ravel(), halves.rejected.ravel()])[is_rejected, pair]
        return Slots(indices, halves.weights.ravel()[pair])

    weights = ones if weights is None else weights.astype(operator.dtype)
    slots = resample_to_slots(weights, slot_count, offset=uniforms[-1], active_count=slot_count)
    slots = lax.fori_loop(0, level_count, split_level, slots)
    max_multiplicities = compute_max_multiplicities(weights, size)
    candidates = jax.vmap(lambda row: enforce_multiplicities(row, max_multiplicities, size))(
        slots.indices.reshape(-1, size)
    )
    return SplitResult(candidates[:, None], None)
