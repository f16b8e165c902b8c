"""Convert one array of any library to numbers, and take rows of it."""

import contextlib
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._backend.sharding import gather_rows, gather_shards
from .._validation import format_value, is_traced
from .layout import RowSelection
from .lazy_matrix import LazyMatrix
from .schema import Categorical, Shape
from .table import BLOCK

_FLOAT_TYPES = (float, np.floating)


def convert_to_array(values: Any, title: str) -> Any:
    """Real numbers with at least one axis: in NumPy, unless they belong on a device or a disk."""
    if values is None:
        raise TypeError(
            f"{title} is neither numeric nor categorical. Convert it to numbers, or list the "
            "other columns as variables=; `take` can still be given all of them."
        )
    if isinstance(values, Categorical):
        raise TypeError(f"{title} must be numeric, but holds text or categories.")
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            f"{title} has masked values, {np.ma.count_masked(values)} in all. Drop or fill those "
            "draws first."
        )
    if isinstance(values, jax.Array) and jnp.issubdtype(values.dtype, jax.dtypes.prng_key):
        raise TypeError(f"{title} is a PRNG key. The key is the first argument.")
    if _is_pinned_to_device(values):
        array = gather_shards(values, keep_draws_split=True)
    else:
        array = values if _is_lazy(values) else np.asarray(values)
    if array.dtype == object:
        array = _convert_objects(np.asarray(array), title, type(values).__name__)
    real_kinds = (jnp.floating, jnp.integer, jnp.bool_)
    if array.dtype.kind == "m" or not any(jnp.issubdtype(array.dtype, kind) for kind in real_kinds):
        raise TypeError(f"{title} must be numeric and real, but has dtype {array.dtype}.")
    if not array.shape:
        raise ValueError(f"{title} is a scalar, but needs a leading axis of draws.")
    return array


def convert_to_matrix(array: Any, sample_ndim: int) -> Any:
    """The array as (draws, columns), without reading or copying one that is large."""
    lazy_matrix = LazyMatrix(array, sample_ndim)
    is_large = math.prod(lazy_matrix.shape) > BLOCK
    if isinstance(array, np.ndarray):
        needs_copy = array.ndim > max(3 - sample_ndim, 1) and not array.flags.c_contiguous
        return lazy_matrix if needs_copy and is_large else array.reshape(lazy_matrix.shape)
    if isinstance(array, jax.Array):
        return array.reshape(lazy_matrix.shape)
    return lazy_matrix if is_large else lazy_matrix[:]


def take_array_rows(array: Any, rows: RowSelection) -> Any:
    shape = get_shape(array)
    if not shape:
        raise ValueError(
            f"Cannot take rows of {format_value(array)} in samples: it has no axis of draws."
        )
    ndim = rows.layout.count_draw_axes(shape)
    rows.check_draw_shape(shape[:ndim])
    if isinstance(array, jax.Array) or is_traced(rows.indices):
        array = gather_shards(jnp.asarray(array), keep_draws_split=True)
        flat = array.reshape(math.prod(shape[:ndim]), *array.shape[ndim:])
        return gather_rows(flat, rows.indices)
    indices = np.asarray(rows.indices)
    if isinstance(array, list | tuple):
        flat = array if ndim == 1 else list(itertools.chain(*array))
        return type(array)(flat[index] for index in indices.tolist())
    if _is_lazy(array):
        return LazyMatrix(array, ndim)[indices].reshape(*indices.shape, *shape[ndim:])
    return array[np.unravel_index(indices, shape[:ndim])]


def get_shape(array: Any) -> Shape:
    """The shape of a nested list, which may be ragged, is that of its first entries."""
    if isinstance(array, list | tuple) and array:
        return (len(array), *get_shape(array[0]))
    return np.shape(array)


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, _FLOAT_TYPES) and math.isnan(value))


def _convert_objects(objects: np.ndarray, title: str, type_name: str) -> np.ndarray:
    """An object array of numbers, or of sequences of one shape, as floats. None becomes NaN."""
    if not objects.shape:
        raise TypeError(
            f"{title} must be numeric arrays, a data frame, or an xarray or ArviZ object, but is "
            f"of type {type_name}. Pass its draws, and any weights as weights=."
        )
    first_value: Any = next((value for value in objects.flat if not is_missing(value)), None)
    try:
        if isinstance(first_value, np.datetime64 | np.timedelta64):
            raise TypeError(f"it holds {first_value!r}")
        cell_shape = np.shape(first_value)
        if not cell_shape:
            return objects.astype(float)
        # Checking each cell is slow, and only needed if one is missing or of another shape.
        with contextlib.suppress(TypeError, ValueError):
            return _stack_cells(objects.ravel().tolist()).reshape(*objects.shape, *cell_shape)
        missing_cell = np.full(cell_shape, np.nan)
        cells = [missing_cell if is_missing(cell) else cell for cell in objects.flat]
        return np.array(cells, float).reshape(*objects.shape, *cell_shape)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{title} must hold real numbers, or lists of them that all have one length ({error}). "
            "Convert it, or list the other columns as variables=."
        ) from error


def _stack_cells(cells: list[Any]) -> np.ndarray:
    """`np.array(cells, float)`, in a faster way for the lists that frames often hold."""
    if set(map(type, cells)) == {list} and len(set(map(len, cells))) == 1:
        return np.fromiter(itertools.chain.from_iterable(cells), float)
    return np.array(cells, float)


def _is_pinned_to_device(values: Any) -> bool:
    if not isinstance(values, jax.Array):
        return False
    if is_traced(values) or values.committed:
        return True
    return any(device.platform != "cpu" for device in values.devices())


def _is_lazy(values: Any) -> bool:
    """True for the arrays of dask, zarr and h5py, and for xarray's variables."""
    is_indexable = hasattr(values, "__array__") and hasattr(values, "__getitem__")
    is_foreign = is_indexable and not isinstance(values, np.ndarray | np.generic | jax.Array)
    return is_foreign and isinstance(getattr(values, "dtype", None), np.dtype)
