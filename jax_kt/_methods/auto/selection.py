"""Select a coreset from a pool: compute a Gram matrix, halve to a candidate, and refine it.

A large coreset is built in parts, each from its own share of the pool.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._backend.arrays import AnyArray, get_array_namespace, move_to_host, sum_by_index
from ..._backend.config import BackendConfig
from ..._backend.control_flow import run_loop, set_at
from ..._backend.dispatch import run_stage
from ..._backend.xla_workarounds import gather_entries
from ..._halving.levels import halve_repeatedly
from ..._linalg.gram_operator import GramOperator
from ..._linalg.products import sum_kernel_columns
from ..._statistics.resampling import (
    Slots,
    compute_max_multiplicities,
    enforce_multiplicities,
    resample_to_slots,
)
from ..._summary.pool import Pool
from ..._summary.projection import ProjectedError
from ..._summary.subset import WeightedSubset, make_fixed_permutation
from .config import AutoConfig, SelectionShape, plan_selection
from .swaps import refine_by_swaps

_MIN_UNIFORM_COUNT = 2**14


class _Parts(NamedTuple):
    """Independent selection problems, each on its own share of the pool."""

    subsets: WeightedSubset
    """Indices into the pool. A weight is an expected number of coreset points."""
    sizes: Int[AnyArray, " parts"]
    """How many points each part selects. The earlier parts are the larger ones."""
    uniforms: Float[AnyArray, "parts uniforms"]
    kept: Slots
    """Points that are in the coreset already, each with a part's share of the weight -1."""


class _PartState(NamedTuple):
    selected: Int[AnyArray, "parts slots"]
    """Indices into the pool."""
    error: ProjectedError | None
    """What the pool and the parts so far lack of the input, in units of one coreset point."""


def select_from_pool(
    backend: BackendConfig,
    *,
    key: PRNGKeyArray,
    pool: Pool,
    size: int,
    capacity: int,
    draw_count: int,
    has_even_weights: bool,
    config: AutoConfig,
) -> Int[Any, " size"]:
    """Ascending indices of `size` new points, in the summary that the pool came from."""
    pool_length = len(pool.subset.indices)
    subset = pool.subset._replace(indices=np.arange(pool_length, dtype=np.int32))
    subset = move_to_host(subset).scale_to_total(size)
    needs_splitting = capacity > config.max_single_part_size and not has_even_weights
    split_length = pool_length + capacity if needs_splitting else pool_length
    shape = plan_selection(
        config, backend, capacity=capacity, pool_length=split_length, draw_count=draw_count
    )
    if needs_splitting:
        subset = _split_heavy_points(subset, size, split_length, shape.part_count)

    # The pool's operator holds any kept points after the pool's own.
    kept_indices = np.arange(pool_length, len(pool.operator), dtype=np.int32)
    total_size = size + len(kept_indices)
    parts = _build_parts(
        backend, key=key, subset=subset, kept_indices=kept_indices, size=size, shape=shape
    )
    xp = get_array_namespace(parts.uniforms)
    state = _PartState(
        selected=xp.zeros((shape.part_count, shape.slot_count), np.int32),
        error=None if pool.error is None else move_to_host(pool.error).scale_values(total_size),
    )
    select_part = partial(
        _select_part,
        backend=backend,
        operator=pool.operator,
        parts=parts,
        shape=shape,
        config=config,
    )
    state = run_loop(xp, select_part, state, shape.part_count)
    # Slot by slot across the parts, the unused slots come last.
    pool_indices = state.selected.T.ravel()[:size]
    return xp.sort(xp.asarray(pool.subset.indices)[pool_indices])


def _build_parts(
    backend: BackendConfig,
    *,
    key: PRNGKeyArray,
    subset: WeightedSubset,
    kept_indices: Int[np.ndarray, " kept"],
    size: int,
    shape: SelectionShape,
) -> _Parts:
    part_count = shape.part_count
    uniform_count = part_count * (shape.slot_count << shape.level_count)
    uniforms = run_stage(
        _draw_uniforms,
        backend,
        has_fixed_structure=True,
        key=key,
        # A power of two lets many calls share a program.
        count=max(1 << (uniform_count - 1).bit_length(), _MIN_UNIFORM_COUNT),
        dtype=subset.weights.dtype,
    )
    # The target is that of the complete coreset, of which the kept points supply their share.
    target_scale = (size + len(kept_indices)) / size
    subset = subset._replace(corrected_weights=subset.corrected_weights * target_scale)
    uniforms, subsets = move_to_host((uniforms, _partition_pool(subset, shape)))
    sizes = (size + part_count - 1 - np.arange(part_count)) // part_count
    return _Parts(
        subsets=subsets,
        sizes=get_array_namespace(uniforms).asarray(sizes, np.int32),
        uniforms=uniforms[:uniform_count].reshape(part_count, -1),
        kept=Slots(kept_indices, np.full(len(kept_indices), -1 / part_count, uniforms.dtype)),
    )


def _select_part(
    index: Any,
    state: _PartState,
    *,
    backend: BackendConfig,
    operator: GramOperator,
    parts: _Parts,
    shape: SelectionShape,
    config: AutoConfig,
) -> _PartState:
    if shape.part_count > 1:
        backend.report_progress("selecting parts", shape.part_count)
    part = parts.subsets.select_entries(index)
    gram, target_offset = run_stage(
        _compute_gram,
        backend,
        operator=operator,
        indices=part.indices,
        kept=parts.kept,
        error=state.error,
    )
    positions = select_from_gram(
        backend,
        gram=gram,
        part=part,
        target_offset=target_offset,
        uniforms=parts.uniforms[index],
        size=parts.sizes[index],
        shape=shape,
        config=config,
    )
    state = state._replace(selected=set_at(state.selected, index, part.indices[positions]))
    if shape.part_count == 1:
        return state

    # Later parts also cancel the error that this one leaves, as far as it is measured.
    xp = get_array_namespace(parts.uniforms)
    residual = part.corrected_weights - _count_selections(positions, parts.sizes[index], part)
    error = run_stage(
        _add_error,
        backend,
        operator=operator,
        error=state.error,
        indices=xp.append(part.indices, parts.kept.indices),
        weights=xp.append(residual, parts.kept.weights),
    )
    return state._replace(error=error)


def select_from_gram(
    backend: BackendConfig,
    *,
    gram: Float[Array, "n n"],
    part: WeightedSubset,
    target_offset: Float[Array, " n"],
    uniforms: Float[AnyArray, " uniforms"],
    size: Int[Any, ""],
    shape: SelectionShape,
    config: AutoConfig,
) -> Int[Any, " slots"]:
    """Positions in `part`, of which the first `size` count.

    The kernel summed over them should equal gram @ part.corrected_weights + `target_offset`.
    These programs know nothing of n, d or the kernel, so one compiled copy serves every call.
    """
    max_multiplicities = compute_max_multiplicities(part.weights, size)
    if shape.part_count > 1:
        # A point that repeats anyway may make up for its shortfall in earlier parts.
        max_multiplicities = max_multiplicities + (max_multiplicities > 1)
    slots = resample_to_slots(
        part.weights, len(uniforms), offset=uniforms[-1], active_count=size << shape.level_count
    )
    candidate = run_stage(
        _halve_to_candidate,
        backend,
        has_fixed_structure=True,
        gram=gram,
        slots=slots,
        uniforms=uniforms,
        level_count=shape.level_count,
    )
    candidate = enforce_multiplicities(move_to_host(candidate), max_multiplicities, size)
    refined = run_stage(
        refine_by_swaps,
        backend,
        has_fixed_structure=True,
        gram=gram,
        initial=candidate,
        initial_residual=_count_selections(candidate, size, part) - part.corrected_weights,
        target_offset=target_offset,
        max_multiplicities=max_multiplicities,
        active_mask=get_array_namespace(size).arange(len(candidate)) < size,
        round_count=shape.round_count,
        config=config,
    )
    return move_to_host(refined)


def _draw_uniforms(
    backend: BackendConfig, *, key: PRNGKeyArray, count: int, dtype: np.dtype
) -> Float[Array, " count"]:
    return jax.random.uniform(key, (count,), dtype)


def _compute_gram(
    backend: BackendConfig,
    *,
    operator: GramOperator,
    indices: Int[Array, " n"],
    kept: Slots,
    error: ProjectedError | None,
) -> tuple[Float[Array, "n n"], Float[Array, " n"]]:
    """The Gram matrix at `indices`, and what the kept points and the error add to the target."""
    target_offset = jnp.zeros(len(indices), operator.dtype)
    if len(kept.indices):
        target_offset += sum_kernel_columns(operator, indices, kept.indices, kept.weights)
    if error is not None:
        target_offset += error.evaluate_at(operator, indices)
    return operator.select_points(indices).compute_large_matrix(), target_offset


def _halve_to_candidate(
    backend: BackendConfig,
    *,
    gram: Float[Array, "n n"],
    slots: Slots,
    uniforms: Float[Array, " slots"],
    level_count: int,
) -> Int[Array, " size"]:
    return halve_repeatedly(
        lambda indices: gather_entries(gram, indices[:, None], indices[None]),
        slots,
        uniforms,
        block_size=2 * (len(uniforms) >> level_count),
        level_count=level_count,
        backend=backend,
    ).indices


def _add_error(
    backend: BackendConfig,
    *,
    operator: GramOperator,
    error: ProjectedError,
    indices: Int[Array, " n"],
    weights: Float[Array, " n"],
) -> ProjectedError:
    return error.add_points(operator, indices, weights)


def _count_selections(
    positions: Int[AnyArray, " slots"], size: Int[Any, ""], part: WeightedSubset
) -> Float[Any, " n"]:
    """How often each point of `part` is among the first `size` of `positions`."""
    active_mask = get_array_namespace(positions, size).arange(len(positions)) < size
    return sum_by_index(positions, active_mask.astype(part.weights.dtype), len(part.weights))


def _partition_pool(subset: WeightedSubset, shape: SelectionShape) -> WeightedSubset:
    """Parts that resemble each other, each in shuffled order."""
    padded = subset.pad_to_multiple(shape.part_count * shape.part_length)
    order = make_fixed_permutation(shape.part_length)
    return padded.select_entries(shape.part_count * order + np.arange(shape.part_count)[:, None])


def _split_heavy_points(
    subset: WeightedSubset, size: int, length: int, part_count: int
) -> WeightedSubset:
    """Heaviest first, with a heavy point copied for each coreset point, at most once a part.

    More copies within a part would be selected too rarely: a swap can drop any of them, but seldom
    meets the few that are not yet selected.
    """
    xp = get_array_namespace(*subset)
    subset = subset.select_entries(xp.argsort(-subset.weights))
    copy_counts = compute_max_multiplicities(subset.weights, size).clip(1, part_count)
    sources = xp.searchsorted(xp.cumsum(copy_counts), xp.arange(length), side="right")
    is_used = sources < len(copy_counts)
    sources = xp.where(is_used, sources, 0)
    fractions = is_used.astype(subset.weights.dtype) / copy_counts[sources].astype(
        subset.weights.dtype
    )
    copies = subset.select_entries(sources)
    return WeightedSubset(
        copies.indices, copies.weights * fractions, copies.corrected_weights * fractions
    )
