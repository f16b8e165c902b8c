"""Arrays that are split across devices."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PyTree

from .._validation import is_traced
from .compilation import jit_with_cache

T = TypeVar("T")


def get_row_sharding(arrays: list[Any]) -> NamedSharding | None:
    """How the first array that is split along its draws is split along those, if any is."""
    for sharding in map(_get_split_sharding, arrays):
        if sharding and sharding.spec[0]:
            return NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
    return None


def get_mesh_axes(sharding: NamedSharding) -> tuple[str, ...]:
    return tuple(jax.tree.leaves(sharding.spec[0]))


def gather_shards(array: Any, keep_draws_split: bool = False) -> Any:
    """The array with no axis split across devices, or none but its draws."""
    sharding = _get_split_sharding(array)
    if sharding is None:
        return array
    by_rows = get_row_sharding([array]) if keep_draws_split else None
    return _apply_sharding(array, by_rows or NamedSharding(sharding.mesh, PartitionSpec()))


@jit_with_cache
def run_on_shards(
    function: Callable[..., T], sharding: NamedSharding, sharded: PyTree, *replicated: Any
) -> T:
    """Run `function(mesh axes, shard of split, *whole)` everywhere; the results must agree."""
    arrays, static = eqx.partition(replicated, eqx.is_array)
    return jax.shard_map(
        lambda shard, arrays: function(
            get_mesh_axes(sharding), shard, *eqx.combine(arrays, static)
        ),
        mesh=sharding.mesh,
        in_specs=(sharding.spec, PartitionSpec()),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(jax.tree.map(lambda leaf: _apply_sharding(leaf, sharding), sharded), arrays)


def gather_rows(array: Any, rows: Int[Any, "*batch m"]) -> Any:
    """array[rows], which moves no other rows between devices."""
    sharding = get_row_sharding([array])
    return (
        run_on_shards(_gather_shard_rows, sharding, array, rows)
        if sharding
        else _gather_local_rows(array, rows)
    )


def _gather_local_rows(array: Any, rows: Int[Any, "*batch m"]) -> Any:
    """JAX would clamp a row that is out of range, and so hide the mistake."""
    return array.at[rows].get(mode="fill") if isinstance(array, jax.Array) else array[rows]


def _gather_shard_rows(axes: tuple[str, ...], shard: Array, rows: Int[Array, "*batch m"]) -> Array:
    local = rows - lax.axis_index(axes).astype(int) * len(shard)
    local_rows = shard.at[local].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return lax.psum(local_rows, axes).astype(shard.dtype)


def _apply_sharding(array: Any, sharding: NamedSharding) -> Array:
    if is_traced(array):
        return jax.sharding.reshard(array, sharding) if sharding.mesh.explicit_axes else array
    return jax.device_put(array, sharding)


def _get_split_sharding(array: Any) -> NamedSharding | None:
    if not isinstance(array, jax.Array):
        return None
    sharding = jax.typeof(array).sharding if is_traced(array) else array.sharding
    return sharding if isinstance(sharding, NamedSharding) and any(sharding.spec) else None
