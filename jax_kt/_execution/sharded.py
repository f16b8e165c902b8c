"""Summarise each shard of a sample on its own device, and gather only the summaries."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend.arrays import AnyArray, move_to_host
from .._backend.dispatch import run_nondifferentiable
from .._backend.sharding import run_on_shards
from .._input.centring import Centring
from .._input.sample import PreparedSample
from .._input.table import Table
from .._kernels.base import Kernel
from .._summary.measure import Measure
from .._summary.pool import Summary
from .._summary.subset import WeightedSubset
from .._summary.summary import SummaryConfig, summarise_measure


class _Shard(NamedTuple):
    leaves: list[Array]
    weights: Float[AnyArray, " n"] | None
    target_weights: Float[AnyArray, " n"] | None


class _SharedArguments(NamedTuple):
    key: PRNGKeyArray
    empty_table: Table
    centring: Centring
    kernel: Kernel
    config: SummaryConfig
    size: int


def summarise_shards(
    key: PRNGKeyArray,
    sample: PreparedSample,
    sharding: NamedSharding,
    config: SummaryConfig,
    size: int,
) -> Summary:
    table = sample.table
    if table.draws > jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
        raise ValueError(
            f"samples has {table.draws:,} sharded draws. Indices beyond 2^31 need jax_enable_x64."
        )
    shards = _Shard(
        leaves=table.leaves,
        weights=sample.get_selectable_weights(),
        target_weights=None if sample.allowed is None else sample.get_weights(),
    )
    shared = _SharedArguments(
        key=key,
        empty_table=table._replace(leaves=[]),
        centring=sample.centring,
        kernel=sample.centring.translate_kernel(sample.kernel),
        config=config,
        size=size,
    )
    subset, points = move_to_host(run_on_shards(_summarise_shard, sharding, shards, shared))
    measure = Measure(
        points,
        subset.weights,
        shared.kernel,
        has_even_weights=shards.weights is None,
        corrected_weights=subset.corrected_weights,
    )
    return Summary(measure, table.draws, subset.indices)


def broadcast_indices(
    indices: Int[AnyArray, " size"], sharding: NamedSharding
) -> Int[Array, " size"]:
    """Hosts may round differently, and so select differently. The first device's choice holds."""
    return run_on_shards(_take_from_first_device, sharding, None, indices)


def _summarise_shard(
    axes: tuple[str, ...], shard: _Shard, shared: _SharedArguments
) -> tuple[WeightedSubset, Array]:
    points = shared.centring.compute_points(shared.empty_table._replace(leaves=shard.leaves))
    shard_index = lax.axis_index(axes).astype(int)
    measure = Measure(
        points,
        shard.weights,
        shared.kernel,
        has_even_weights=shard.weights is None,
        corrected_weights=shard.target_weights,
    )
    subset = run_nondifferentiable(
        summarise_measure,
        key=shared.key,
        measure=measure,
        max_length=shared.config.get_max_length(shared.size, lax.axis_size(axes)),
        config=shared.config,
        piece_index=shard_index + 1,
    )
    global_subset = subset._replace(indices=subset.indices + shard_index * len(points))
    return lax.all_gather((global_subset, points[subset.indices]), axes, tiled=True)


def _take_from_first_device(axes: tuple[str, ...], _: None, indices: Array) -> Array:
    all_axes = jax.sharding.get_abstract_mesh().manual_axes
    return lax.psum(jnp.where(lax.axis_index(all_axes) == 0, indices, 0), all_axes)
