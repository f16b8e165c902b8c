"""Compress and Compress++ (Shetty, Dwivedi and Mackey, arXiv 2111.07941)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend.arrays import plan_tiles
from .._halving.levels import Window, halve_levels
from .._resource_limits import check_evaluation_count
from .._statistics.resampling import Slots, resample_to_slots
from .._summary.measure import Measure
from .._validation import check_integer
from .base import BlockLevel, Method, check_method
from .kernel_thinning import KernelThinning


class Compress(Method):
    """Halve blocks, join four halves, halve again: near-linear time.

    As published, this returns 2^g sqrt(n) points for n a power of 4. A larger `size`
    widens the blocks. If halving leaves more than `size` points, `KernelThinning` reduces
    them to `size`.

    Args:
        g: Oversampling. Each step up quadruples the blocks and the time.
        halve: Any method that returns distinct indices; it is symmetrised here.
    """

    g: int
    halve: Method

    def __init__(self, g: int = 0, halve: Method | None = None):
        self.g = check_integer(g, "g", 0)
        self.halve = _check_halve(halve)

    def __call__(self, key: PRNGKeyArray, measure: Measure, size: int) -> Int[Array, " size"]:
        levels = plan_levels(self._get_block_sizes(len(measure), size), total_share=1.0)
        return _compress_then_thin(key, measure, size, levels, self.halve, KernelThinning())

    def check_scale(self, draws: int, size: int) -> None:
        _check_scale(draws, size, self._get_block_sizes(draws, size), KernelThinning())

    def _get_block_sizes(self, point_count: int, size: int) -> list[int]:
        return compute_block_sizes(point_count, max(size, 2**self.g * math.sqrt(point_count)))


class CompressPP(Method):
    """Compress to about 2^g max(size, sqrt(n)) points, then thin those to `size`.

    The halvings and the thinning share their methods' failure probability as published.

    Args:
        g: Oversampling. Each step up quadruples the time.
        halve: Any method that returns distinct indices; it is symmetrised here.
        thin: Any method.
    """

    g: int
    halve: Method
    thin: Method

    def __init__(self, g: int = 4, halve: Method | None = None, thin: Method | None = None):
        self.g = check_integer(g, "g", 0)
        self.halve = _check_halve(halve)
        self.thin = KernelThinning() if thin is None else check_method(thin, "thin")

    def __call__(self, key: PRNGKeyArray, measure: Measure, size: int) -> Int[Array, " size"]:
        block_sizes = self._get_block_sizes(len(measure), size)
        thinning_share = compute_thinning_share(len(block_sizes), self.g)
        levels = plan_levels(block_sizes, total_share=1 - thinning_share)
        thin = self.thin.scale_failure_probability(thinning_share)
        return _compress_then_thin(key, measure, size, levels, self.halve, thin)

    def weigh(self, measure: Measure, indices: Int[Array, " size"]) -> Float[Array, " size"] | None:
        return self.thin.weigh(measure, indices)

    def check_scale(self, draws: int, size: int) -> None:
        _check_scale(draws, size, self._get_block_sizes(draws, size), self.thin)

    def _get_block_sizes(self, point_count: int, size: int) -> list[int]:
        return compute_block_sizes(point_count, 2**self.g * max(size, math.sqrt(point_count)))


def compute_block_sizes(point_count: int, min_output_size: float) -> list[int]:
    """The block size at each level, for as many levels as leave `min_output_size` points."""
    level_count = max(int(point_count / min_output_size).bit_length() - 1, 0)
    return [
        point_count // (2 * 4 ** (level_count - 1)) * 2 ** (level + 1)
        for level in range(level_count)
    ]


def plan_levels(block_sizes: list[int], total_share: float) -> list[BlockLevel]:
    """Each level gets an equal part of `total_share`, and divides it among its blocks."""
    level_count = len(block_sizes)
    return [
        BlockLevel(block_size, total_share / (level_count * 4 ** (level_count - 1 - level)))
        for level, block_size in enumerate(block_sizes)
    ]


def compute_thinning_share(level_count: int, g: int) -> float:
    # With g = 0 the published share is 0, as nothing is left to thin; other sizes need one.
    round_count = max(g, 1)
    return round_count / (round_count + 2**g * level_count)


def _check_scale(draw_count: int, size: int, block_sizes: list[int], thin: Method) -> None:
    halving_cost = sum((draw_count >> level) * block for level, block in enumerate(block_sizes))
    remaining_count = draw_count >> len(block_sizes)
    check_evaluation_count(
        halving_cost + remaining_count**2,
        f"Compressing {draw_count:,} draws to {size:,}",
        "Lower g or size, or use the default method, which takes linear time.",
    )
    thin.check_scale(remaining_count, size)


def _check_halve(halve: Method | None) -> Method:
    halve = KernelThinning() if halve is None else check_method(halve, "halve")
    if not halve.has_distinct_indices:
        raise ValueError(
            f"halve must return distinct indices, got {type(halve).__name__} with unique=False."
        )
    return halve


def _compress_then_thin(
    key: PRNGKeyArray,
    measure: Measure,
    size: int,
    levels: list[BlockLevel],
    halve: Method,
    thin: Method,
) -> Int[Array, " size"]:
    if not levels:
        return thin(key, measure, size)
    point_count = len(measure)
    slots = Slots(jnp.arange(point_count, dtype=jnp.int32), jnp.ones_like(measure.masses()))
    if measure.weights is not None:
        # Halving methods take equal weights, so points are repeated in proportion to theirs.
        offset_key = jax.random.fold_in(key, 2 * point_count + 1)
        offset = jax.random.uniform(offset_key, (), slots.weights.dtype)
        resampled = resample_to_slots(measure.masses(), point_count, offset, point_count)
        slots = slots._replace(indices=resampled.indices)
    if measure.backend.max_window_size:
        slots = _compress_level_by_level(key, measure, slots, levels, halve)
    else:
        slots = _compress_slots(key, measure, slots, levels, halve, levels[-1].block_size)
    if len(slots.indices) == size:
        return jnp.asarray(slots.indices)
    # Points that filled no block skipped some halvings, and so weigh less.
    has_equal_weights = len(slots.indices) << len(levels) == point_count
    pool = measure.select_points(slots.indices, None if has_equal_weights else slots.weights)
    return slots.indices[thin(jax.random.fold_in(key, 2 * point_count), pool, size)]


def _compress_slots(
    key: PRNGKeyArray,
    measure: Measure,
    slots: Slots,
    levels: list[BlockLevel],
    halve: Method,
    window_size: int,
) -> Slots:
    """Symmetrised halving at all `levels`, in one compiled loop."""
    first_block_size = levels[0].block_size
    key, flip_key = jax.random.split(key)
    queue_length = 2 * len(slots.indices) + window_size
    flips = jax.random.bernoulli(flip_key, shape=(queue_length // first_block_size + 1,))

    def halve_window(window: Window) -> Slots:
        level_index = window.level if len(levels) > 1 else 0
        halving_key = jax.random.fold_in(key, window.offset)
        points = measure.select_points(window.slots.indices)
        kept = halve.halve_blocks(halving_key, points, levels, level_index)
        kept_mask = jnp.zeros(window_size, bool).at[kept].set(True)
        # Each block uses the random flip that belongs to its start in the queue.
        block_size = first_block_size << level_index
        block_starts = (
            window.offset.astype(jnp.int32) + jnp.arange(window_size) // block_size * block_size
        )
        is_dropped = kept_mask == flips[block_starts // first_block_size]
        half = jnp.argsort(is_dropped, stable=True)[: window_size // 2]
        return Slots(window.slots.indices[half], 2 * window.slots.weights[half])

    return halve_levels(
        halve_window,
        slots,
        block_sizes=[level.block_size for level in levels],
        window_size=window_size,
        backend=measure.backend,
    )


def _compress_level_by_level(
    key: PRNGKeyArray, measure: Measure, slots: Slots, levels: list[BlockLevel], halve: Method
) -> Slots:
    """Each level has a loop of its own, of known length, over many blocks at once."""
    leftovers = []
    for level_index, level in enumerate(levels):
        block_count = len(slots.indices) // level.block_size
        end = block_count * level.block_size
        leftovers.append(Slots(slots.indices[end:], slots.weights[end:]))
        max_block_count = measure.backend.max_window_size // level.block_size
        _, blocks_per_window = plan_tiles(block_count, max_block_count)
        slots = _compress_slots(
            jax.random.fold_in(key, level_index),
            measure,
            Slots(slots.indices[:end], slots.weights[:end]),
            [level],
            halve,
            blocks_per_window * level.block_size,
        )
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), slots, *reversed(leftovers))
