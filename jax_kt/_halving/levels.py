"""Halve level after level in one compiled loop."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend.config import BackendConfig
from .._statistics.resampling import Slots
from .kernel_halving import Pairs, compute_pair_gram, compute_running_max_thresholds, halve_pairs

# The probability that the bound of kernel halving fails anywhere in one `halve_repeatedly`.
_FAILURE_PROBABILITY = 0.25


class Window(NamedTuple):
    """Successive entries of the queue that all levels share."""

    level: Int[Array, ""]
    offset: Int[Array, ""]
    """Windows that hold different points have different offsets, below twice the input's length."""
    slots: Slots


class _Step(NamedTuple):
    """The halving of one window. The offsets are into the queue."""

    level: Any
    read_offset: Any
    write_offset: Any
    next_read_offset: Any


class _QueuePlan(NamedTuple):
    steps: list[_Step]
    result_ranges: list[slice]
    """The last level's output, and then the points that each level left, last level first."""
    length: int


class _QueueState(NamedTuple):
    queue: Slots
    next_window: Slots


def halve_levels(
    halve_window: Callable[[Window], Slots],
    slots: Slots,
    *,
    block_sizes: Sequence[int],
    window_size: int,
    backend: BackendConfig,
) -> Slots:
    """Halve, at level j, every whole block of `block_sizes[j]` points; return what is left.

    `halve_window` always sees `window_size` points, a multiple of every block size, so it is
    compiled once. Points that fill no block at their level join the result as they are.
    """
    plan = _plan_queue(len(slots.indices), block_sizes, window_size)

    def read_window(queue: Slots, offset: Array | int) -> Slots:
        return jax.tree.map(lambda field: lax.dynamic_slice(field, [offset], [window_size]), queue)

    def run_step(state: _QueueState, packed_step: Array) -> tuple[_QueueState, None]:
        backend.report_progress("halving", len(plan.steps))
        step = _Step(*packed_step)
        window = Window(step.level.astype(jnp.int32), step.read_offset, state.next_window)
        # A level's last window may run over; the next level overwrites that output.
        queue = jax.tree.map(
            lambda field, half: lax.dynamic_update_slice(field, half.ravel(), [step.write_offset]),
            state.queue,
            halve_window(window),
        )
        # Read after the write: read before it, and XLA copies the whole queue in every step.
        return _QueueState(queue, read_window(queue, step.next_read_offset)), None

    queue = jax.tree.map(lambda field: jnp.pad(field, (0, plan.length - len(field))), slots)
    # Unsigned offsets need no code for negative indices.
    packed_steps = jnp.asarray(np.array(plan.steps, np.uint32))
    state, _ = lax.scan(run_step, _QueueState(queue, read_window(queue, 0)), packed_steps)
    return jax.tree.map(
        lambda field: jnp.concatenate([field[part] for part in plan.result_ranges]), state.queue
    )


def _plan_queue(point_count: int, block_sizes: Sequence[int], window_size: int) -> _QueuePlan:
    """Each level reads its own range of the queue, and appends the next level's."""
    steps = []
    result_ranges = []
    start = 0
    end = point_count
    for level, block_size in enumerate(block_sizes):
        halved_count = (end - start) // block_size * block_size
        for offset in range(0, halved_count, window_size):
            is_last = offset + window_size >= halved_count
            steps.append(
                _Step(
                    level=level,
                    read_offset=start + offset,
                    write_offset=end + offset // 2,
                    next_read_offset=end if is_last else start + offset + window_size,
                )
            )
        result_ranges.insert(0, slice(start + halved_count, end))
        start = end
        end += halved_count // 2
    return _QueuePlan(steps, [slice(start, end), *result_ranges], length=end + window_size)


def halve_repeatedly(
    compute_gram: Callable[[Int[Array, " block"]], Float[Array, "block block"]],
    slots: Slots,
    uniforms: Float[Array, " u"],
    *,
    block_size: int,
    level_count: int,
    backend: BackendConfig,
    dimension: int = 0,
) -> Slots:
    """Kernel halving, `level_count` times, in blocks whose Gram matrices fit in memory.

    It needs one uniform for each point that is dropped. The `dimension` of the points that
    `compute_gram` reads limits how many blocks are halved at once.
    """
    point_count = len(slots.indices)
    assert len(uniforms) >= point_count - (point_count >> level_count)
    block_area = block_size * max(block_size, 4 * dimension)
    lane_count = int(np.clip(backend.tile_area // block_area, 1, point_count // block_size))
    window_size = lane_count * block_size
    delta = _FAILURE_PROBABILITY / (2 * point_count)
    uniforms = jnp.pad(uniforms, (0, window_size))

    def halve_block(block: Slots, uniforms: Array) -> Slots:
        indices = block.indices.reshape(-1, 2).T
        weights = block.weights.reshape(-1, 2).T
        pairs = Pairs(compute_pair_gram(compute_gram(indices.ravel())), weights[0], weights[1])
        keep_second = halve_pairs(
            pairs,
            thresholds=compute_running_max_thresholds(pairs, delta=delta),
            uniforms=uniforms,
            unroll=backend.unroll,
        )
        return Slots(jnp.where(keep_second, indices[1], indices[0]), weights[0] + weights[1])

    def halve_window(window: Window) -> Slots:
        window_uniforms = lax.dynamic_slice(uniforms, [window.offset >> 1], [window_size // 2])
        blocks = jax.tree.map(lambda field: field.reshape(lane_count, -1), window.slots)
        return jax.vmap(halve_block)(blocks, window_uniforms.reshape(lane_count, -1))

    return halve_levels(
        halve_window,
        slots,
        block_sizes=[block_size] * level_count,
        window_size=window_size,
        backend=backend,
    )
