"""Streaming Compress: a binary counter of summaries, merged two at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped, UInt32

from .._backend.arrays import get_array_namespace, move_to_host
from .._backend.config import BackendConfig
from .._backend.floats import compute_power_of_two
from .._kernels.base import Kernel
from .._kernels.default.fit import count_pilot_rows, fit_default_kernel
from .._statistics.resampling import sample_stratified
from .._summary.measure import Measure
from .._summary.subset import make_fixed_permutation
from .._summary.summary import STANDARD_SUMMARY, summarise_measure
from .._validation import is_traced
from .stream_rows import StoredLeaf, add_to_counter

# Level i stands for 2^i buffers of draws. The last level absorbs all that reach it.
_LEVEL_COUNT = 12
_SHORT_BUFFER_LEVEL_COUNT = 8
_MERGE_CONFIG = STANDARD_SUMMARY._replace(block_size=16)
_PILOT_ROW_COUNT = 512
# A merge this many levels below an occupied one is one of many, whose errors average out.
_ROUGH_MERGE_DEPTH = 3
MIN_EXPONENT = -(2**30)
# Bits of `StreamState.scored`.
WITH_SCORES = 1
WITHOUT_SCORES = 2


class LevelBuffer(NamedTuple):
    """A summary that carries its draws along. Equinox's files hold the fields in this order."""

    points: Shaped[Any, "*levels length d"]
    weights: Float[Any, "*levels length"]
    signed: Float[Any, "*levels length"]
    """The weights with their corrections."""
    positions: UInt32[Any, "*levels length 2"]
    draws: list[StoredLeaf]
    scores: Float[Any, "*levels length d"]

    def select_rows(self, rows: Any) -> "LevelBuffer":
        return jax.tree.map(lambda leaf: leaf[rows], self)

    def scale_weights(self, exponent: Int[Array, ""]) -> "LevelBuffer":
        """With the weights multiplied by 2^`exponent`."""
        factor = compute_power_of_two(exponent, self.weights.dtype)
        return self._replace(weights=self.weights * factor, signed=self.signed * factor)

    def build_measure(self, kernel: Kernel) -> Measure:
        return Measure(
            self.points, self.weights, kernel, has_even_weights=False, corrected_weights=self.signed
        )


class StreamState(NamedTuple):
    seen: UInt32[Any, "2"]
    """The number of draws so far."""
    filled: Int[Any, ""]
    """The number of rows in use in `newest`."""
    exponent: Int[Any, ""]
    """Weights are held in units of 2 to this power, which follows the largest so far."""
    weighted: Bool[Any, ""]
    newest: LevelBuffer
    occupied: Bool[Any, " levels"]
    levels: LevelBuffer
    scored: Int[Any, ""]
    """Whether any batch came with scores, and whether any came without."""


class Pieces(NamedTuple):
    """Successive ranges of a batch, none longer than a buffer."""

    rows: LevelBuffer
    row_counts: Int[Any, "*pieces"]
    """The other rows are padding."""


class _Carry(NamedTuple):
    level: Int[Array, ""]
    buffer: LevelBuffer


def make_empty_state(row: LevelBuffer, length: int, *, has_short_buffers: bool) -> StreamState:
    """Unused rows repeat one `row` of weight zero, so kernels see only valid points."""
    level_count = _SHORT_BUFFER_LEVEL_COUNT if has_short_buffers else _LEVEL_COUNT
    xp = jnp if is_traced(row) else np

    def repeat_row(*shape: int) -> LevelBuffer:
        return jax.tree.map(
            lambda leaf: xp.full((*shape, *leaf.shape[1:]), xp.asarray(leaf)[0], leaf.dtype), row
        )

    state = StreamState(
        seen=np.zeros(2, np.uint32),
        filled=np.zeros((), np.int32),
        exponent=np.array(MIN_EXPONENT, np.int32),
        weighted=np.zeros((), bool),
        newest=repeat_row(length),
        occupied=np.zeros(level_count, bool),
        levels=repeat_row(level_count, length),
        scored=np.zeros((), np.int32),
    )
    return set_scored(jax.device_put(state), state.scored)


def set_scored(state: StreamState, scored: Int[Any, ""]) -> StreamState:
    """A concrete `scored` stays so under `jit`, where `finish` can then leave out debiasing."""
    if not is_traced(scored):
        with jax.ensure_compile_time_eval():
            scored = jax.device_put(scored)
    return state._replace(scored=scored)


def absorb_pieces(
    backend: BackendConfig,
    *,
    key: PRNGKeyArray,
    state: StreamState,
    pieces: Pieces,
    exponent: Int[Array, ""],
    kernel: Kernel | None,
    may_merge: bool,
) -> StreamState:
    """Take in the rows of `pieces`, whose weights are in units of 2^`exponent`.

    Merging levels takes most of the time to compile. `may_merge` may be False, which leaves that
    code out, if the rows are fewer than `count_rows_until_merge` returns.
    """
    is_used = jnp.arange(pieces.rows.weights.shape[1])[None] < pieces.row_counts[:, None]
    has_weights = (exponent != 0) | jnp.any((pieces.rows.weights != 1) & is_used)
    state = state._replace(weighted=state.weighted | has_weights)
    # A loop of no or one step updates the state in place, where a branch may copy it.
    step_count = (exponent > state.exponent).astype(jnp.int32)
    state = lax.fori_loop(0, step_count, lambda _, state: _rescale_state(state, exponent), state)
    pieces = pieces._replace(rows=pieces.rows.scale_weights(exponent - state.exponent))
    push_newest = partial(_push_newest, backend, key, kernel=kernel, may_merge=may_merge)
    state, _ = lax.scan(
        lambda state, piece: (_absorb_piece(state, piece, push_newest), None), state, pieces
    )
    return state


def count_rows_until_merge(
    buffer_length: int, *, filled: int = 0, is_first_level_occupied: bool = False
) -> int:
    """The number of further rows that causes the next merge; by default, in an empty stream."""
    free_buffer_count = 1 if is_first_level_occupied else 2
    return free_buffer_count * buffer_length - filled


def join_levels(state: StreamState) -> LevelBuffer:
    """One summary of all that was absorbed. Under `jit`, unused rows remain with weight zero."""
    state = move_to_host(state)
    xp = get_array_namespace(state.filled)
    length = len(state.newest.weights)
    newest = state.newest._replace(signed=state.newest.weights)
    if xp is np:
        parts = [state.levels.select_rows(level) for level in np.flatnonzero(state.occupied)]
        return _join_buffers([*parts, newest.select_rows(slice(state.filled))])
    levels = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), state.levels)
    joined = _join_buffers([levels, newest])
    is_used = xp.append(xp.repeat(state.occupied, length), xp.arange(length) < state.filled)
    return joined._replace(weights=joined.weights * is_used, signed=joined.signed * is_used)


def _absorb_piece(
    state: StreamState, piece: Pieces, push_newest: Callable[[StreamState], StreamState]
) -> StreamState:
    length = len(state.newest.weights)
    offsets = jnp.arange(len(piece.rows.weights), dtype=jnp.int32)
    rows = piece.rows._replace(positions=add_to_counter(state.seen, offsets))
    # Padding is sent beyond both writes.
    destinations = jnp.where(offsets < piece.row_counts, state.filled + offsets, 2 * length)

    def write_rows(state: StreamState, destinations: Array) -> StreamState:
        def write_leaf(old: Array, new: Array) -> Array:
            new = new.astype(old.dtype)
            return old.at[destinations].set(new, mode="drop", wrap_negative_indices=False)

        return state._replace(newest=jax.tree.map(write_leaf, state.newest, rows))

    def start_next_buffer(_: Array, state: StreamState) -> StreamState:
        return write_rows(push_newest(state), destinations - length)

    carry_count, filled = jnp.divmod(state.filled + piece.row_counts, length)
    state = write_rows(state, destinations)
    state = lax.fori_loop(0, carry_count, start_next_buffer, state)
    return state._replace(seen=add_to_counter(state.seen, piece.row_counts), filled=filled)


def _push_newest(
    backend: BackendConfig,
    key: PRNGKeyArray,
    state: StreamState,
    *,
    kernel: Kernel | None,
    may_merge: bool,
) -> StreamState:
    """Add the full buffer `state.newest` to the binary counter."""
    # The count keeps merges independent even if the caller reuses a key.
    key = jax.random.fold_in(key, state.seen[1])
    level_count = len(state.occupied)
    all_levels = jnp.arange(level_count)

    def merge_level(carry: _Carry) -> _Carry:
        is_deep = jnp.any(state.occupied & (all_levels >= carry.level + _ROUGH_MERGE_DEPTH))
        joined = _join_buffers([state.levels.select_rows(carry.level), carry.buffer])
        halved = _halve_buffer(
            backend,
            key,
            joined,
            kernel,
            piece_index=carry.level,
            is_rough=is_deep & ~state.weighted,
        )
        return _Carry(carry.level + 1, halved)

    def is_level_occupied(carry: _Carry) -> Array:
        return (carry.level < level_count) & state.occupied[carry.level]

    carry = _Carry(jnp.int32(0), state.newest)
    if may_merge:
        carry = lax.while_loop(is_level_occupied, merge_level, carry)
    level = jnp.minimum(carry.level, level_count - 1)
    return state._replace(
        occupied=(all_levels == level) | (state.occupied & (all_levels > level)),
        levels=jax.tree.map(lambda old, new: old.at[level].set(new), state.levels, carry.buffer),
    )


def _rescale_state(state: StreamState, exponent: Int[Array, ""]) -> StreamState:
    return state._replace(
        exponent=exponent,
        newest=state.newest.scale_weights(state.exponent - exponent),
        levels=state.levels.scale_weights(state.exponent - exponent),
    )


def _join_buffers(buffers: list[LevelBuffer]) -> LevelBuffer:
    return jax.tree.map(lambda *parts: get_array_namespace(*parts).concatenate(parts), *buffers)


def _halve_buffer(
    backend: BackendConfig,
    key: PRNGKeyArray,
    buffer: LevelBuffer,
    kernel: Kernel | None,
    *,
    piece_index: Int[Array, ""],
    is_rough: Bool[Array, ""],
) -> LevelBuffer:
    length = len(buffer.weights)
    if kernel is None:
        # No pilot can predict a chain, so each merge fits the default kernel to its own draws.
        row_count = min(_PILOT_ROW_COUNT, count_pilot_rows(buffer.points.shape[1]), max(length, 64))
        rows = sample_stratified(buffer.weights, row_count)[make_fixed_permutation(row_count)]
        pilot = buffer.points[rows]
        max_deviation = jnp.abs(buffer.points - pilot[:1]).max(axis=0)
        kernel = fit_default_kernel(pilot, max_deviation, draw_count=length, find_modes=False)
    subset = summarise_measure(
        backend,
        key,
        buffer.build_measure(kernel),
        length // 2,
        _MERGE_CONFIG,
        piece_index=piece_index,
        is_rough=is_rough,
    )
    halved = buffer.select_rows(subset.indices)
    return halved._replace(weights=subset.weights, signed=subset.corrected_weights)
