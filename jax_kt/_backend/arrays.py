"""Operations on NumPy and JAX arrays alike. On NumPy arrays they compile nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree, Shaped

from .._validation import is_traced

AnyArray = np.ndarray | Array


def get_array_namespace(*arrays: Any) -> Any:
    """NumPy if all the arrays are NumPy's, else `jax.numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def matmul(a: Float[AnyArray, "..."], b: Float[AnyArray, "..."]) -> Float[Any, "..."]:
    """a @ b. By default, accelerators would round the factors to TF32 or bfloat16."""
    return a @ b if get_array_namespace(a, b) is np else jnp.matmul(a, b, precision="highest")


def find_top_indices(values: Shaped[AnyArray, "*batch n"], count: int) -> Int[Any, "*batch count"]:
    """Indices of the `count` largest values along the last axis, largest first."""
    if get_array_namespace(values) is jnp:
        return lax.top_k(values, count)[1]
    indices = np.argpartition(-values, count - 1, axis=-1)[..., :count]
    order = np.argsort(-np.take_along_axis(values, indices, axis=-1), axis=-1)
    return np.take_along_axis(indices, order, axis=-1).astype(np.int32)


def find_top_values(
    values: Shaped[AnyArray, "*batch n"], count: int
) -> Shaped[Any, "*batch count"]:
    """The `count` largest values along the last axis, largest first."""
    if get_array_namespace(values) is jnp:
        return lax.top_k(values, count)[0]
    return np.sort(values, axis=-1)[..., ::-1][..., :count]


def compute_running_max(values: Shaped[AnyArray, " n"]) -> Shaped[Any, " n"]:
    if get_array_namespace(values) is jnp:
        return lax.cummax(jnp.asarray(values))
    return np.maximum.accumulate(values)


def sum_by_index(indices: Int[AnyArray, " m"], values: Shaped[AnyArray, " m"], length: int) -> Any:
    """For each index below `length`, the sum of the `values` that have it."""
    if get_array_namespace(indices, values) is jnp:
        return jax.ops.segment_sum(values, indices, length)
    return np.bincount(indices, values, length).astype(values.dtype)


def move_to_host(tree: PyTree) -> PyTree:
    """Concrete arrays as NumPy arrays; or if any array is traced, all as JAX arrays."""
    return jax.tree.map(jnp.asarray, tree) if is_traced(tree) else jax.device_get(tree)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def plan_tiles(length: int, limit: int) -> tuple[int, int]:
    """The count and width of the fewest equal tiles, none over `limit`, that cover `length`."""
    count = ceil_div(length, max(limit, 1))
    return count, ceil_div(length, count)


def round_up_to_bucket(count: int, finest: int = 64) -> int:
    """The next of four lengths to each doubling, in steps of at least `finest`."""
    step = max(1 << max((count - 1).bit_length() - 3, 0), finest)
    return ceil_div(count, step) * step


def pad_rows(rows: Shaped[Any, "n ..."], length: int) -> Shaped[Any, "length ..."]:
    """Pads with copies of the last row, which are valid input for any kernel."""
    extra = length - len(rows)
    return (
        get_array_namespace(rows).pad(rows, [(0, extra)] + [(0, 0)] * (rows.ndim - 1), mode="edge")
        if extra
        else rows
    )


def get_value_dtype(points: Shaped[Any, "..."]) -> jnp.dtype:
    """The precision of kernel values and weights for these points."""
    return jnp.dtype("float64" if points.dtype == jnp.float64 else "float32")


def split_into_tiles(
    array: Shaped[Array, "*batch n"], limit: int, fill: int = 0
) -> Shaped[Array, "..."]:
    """Split the last axis into equal tiles of at most `limit`, padding the last one."""
    *batch, length = array.shape
    count, width = plan_tiles(length, limit)
    padding = [(0, 0)] * len(batch) + [(0, count * width - length)]
    return jnp.pad(array, padding, constant_values=fill).reshape(*batch, count, width)


def merge_tiles(tiles: Shaped[Array, "..."], length: int) -> Shaped[Array, "..."]:
    """Undo `split_into_tiles`."""
    return tiles.reshape(*tiles.shape[:-2], -1)[..., :length]
