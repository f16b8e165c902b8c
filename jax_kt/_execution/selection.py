"""The last two steps of thinning: summarise a sample, and select a coreset from the summary."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend.arrays import AnyArray, get_array_namespace, move_to_host
from .._backend.config import BackendConfig
from .._backend.dispatch import get_device, run_in_stages, run_nondifferentiable
from .._backend.sharding import get_row_sharding
from .._debias.distinct import cap_to_distinct
from .._input.sample import PreparedSample
from .._methods.base import Method, Selection
from .._statistics.resampling import enforce_multiplicities
from .._summary.measure import Measure
from .._summary.pool import Summary
from .._summary.summary import STANDARD_SUMMARY, summarise_measure
from .chunked import should_read_in_chunks, summarise_chunks
from .sharded import broadcast_indices, summarise_shards


def select_coreset(
    key: PRNGKeyArray,
    sample: PreparedSample,
    method: Method,
    size: int,
    *,
    is_debiased: bool,
    has_input_weights: bool,
    progress: bool,
) -> Selection:
    """`size` indices into `sample`, among which are any that it must keep."""
    new_count = size - (0 if sample.kept is None else len(sample.kept))
    if new_count == 0:
        return Selection(get_array_namespace(sample.kept).sort(sample.kept))
    # Methods may repeat a heavy point, which only weights from the user should cause.
    needs_distinct_indices = (
        is_debiased
        and not has_input_weights
        and method.has_distinct_indices
        and not method.has_unequal_weights
    )
    if needs_distinct_indices:
        weights = cap_to_distinct(sample.get_weights(), size)
        sample = replace(sample, weights=weights, user_kernel=sample.kernel)

    summary = summarise_sample(key, sample, method, new_count, progress=progress)
    if is_debiased:
        summary = shorten_summary(key, summary, get_debiased_limit(method, size))
    method = sample.centring.translate_kernel(method)
    indices, weights = select_from_summary(key, summary, method, new_count, progress=progress)

    if needs_distinct_indices:
        indices = _remove_repeats(indices, sample.get_selectable_weights())
    if sample.kept is not None:
        parts = move_to_host([sample.kept, indices])
        xp = get_array_namespace(*parts)
        indices = xp.sort(xp.concatenate(parts))
    return Selection(indices, weights)


def summarise_sample(
    key: PRNGKeyArray, sample: PreparedSample, method: Method, size: int, *, progress: bool
) -> Summary:
    """The sample as one matrix of points: whole, or joined from summaries of chunks or shards."""
    config = method.summary_config
    sharding = get_row_sharding(sample.table.leaves)
    arguments = key, sample.kernel, sample.weights, sample.allowed, sample.kept
    if config and should_read_in_chunks(sample.table, method, arguments):
        summary = summarise_chunks(key, sample, config, size, progress)
    elif config and sharding:
        summary = summarise_shards(key, sample, sharding, config, size)
    else:
        summary = Summary(sample.build_measure(), sample.table.draws)
    return summary._replace(kept_points=sample.get_kept_points())


def get_debiased_limit(method: Method, size: int) -> int:
    """With scores, a method that takes more than linear time gets at most this many points."""
    return 2**63 if method.is_linear_time else STANDARD_SUMMARY.get_max_length(size)


def shorten_summary(key: PRNGKeyArray, summary: Summary, max_length: int) -> Summary:
    """At most about `max_length` points of a summary that is the whole sample, in their order."""
    measure = summary.measure
    if len(measure) <= max_length:
        return summary
    subset = run_nondifferentiable(
        summarise_measure, key, measure.pad_to_bucket(), max_length, piece_index=1
    )
    subset = move_to_host(subset)
    xp = get_array_namespace(subset.indices)
    subset = subset.select_entries(xp.argsort(subset.indices))
    # Padding is a copy of the last point.
    indices = xp.minimum(subset.indices, len(measure) - 1)
    points = get_array_namespace(measure.points, indices).asarray(measure.points)[indices]
    shortened = Measure(points, subset.weights, measure.kernel, has_even_weights=False)
    return summary._replace(measure=shortened, sample_indices=indices)


def select_from_summary(
    key: PRNGKeyArray, summary: Summary, method: Method, size: int, *, progress: bool = False
) -> Selection:
    """The indices are into the sample that `summary` represents."""
    selection = run_in_stages(
        _select_points,
        key=key,
        # These may need 64 bits, and so stay on the host.
        summary=summary._replace(sample_indices=None),
        method=method,
        size=size,
        progress=progress,
    )
    if summary.sample_indices is None:
        return selection
    sample_indices, positions = move_to_host((summary.sample_indices, selection.indices))
    # Methods with unequal weights get summaries in ascending order, so their order holds.
    indices = get_array_namespace(positions).sort(sample_indices[positions])
    return selection._replace(indices=indices)


def _remove_repeats(indices: Int[AnyArray, " size"], weights: Float[Any, " n"]) -> Any:
    """Move repeated indices on to the next draws of comparable weight."""
    indices, weights = move_to_host((indices, weights))
    xp = get_array_namespace(indices)
    is_usable = weights >= weights[indices].min() / 2
    is_usable = xp.where(is_usable.sum() < len(indices), weights > 0, is_usable)
    return enforce_multiplicities(indices, is_usable.astype(np.int32), len(indices))


def move_indices_to_sample(
    indices: Int[AnyArray, " size"], leaves: list[Any]
) -> Int[Array, " size"]:
    """Put `indices` on the device or devices that hold the sample's `leaves`.

    They stay in NumPy if they need 64 bits, which JAX has only under x64.
    """
    if sharding := get_row_sharding(leaves):
        return broadcast_indices(indices, sharding)
    if isinstance(indices, jax.Array):
        return indices
    if indices.max() > np.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
        return indices  # pyright: ignore[reportReturnType]
    return jax.device_put(indices, get_device(leaves))


def _select_points(
    backend: BackendConfig, *, key: PRNGKeyArray, summary: Summary, method: Method, size: int
) -> Selection:
    return method.select_points(backend, key=key, summary=summary, size=size)
