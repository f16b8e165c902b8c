"""Convert tables to points of working precision, without losing their differences to rounding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._backend.arrays import AnyArray, get_array_namespace, move_to_host
from .._kernels.base import translate_kernels
from .._validation import is_traced
from .table import Table, join_columns

# The origin is the median of this many rows of the pilot.
_ORIGIN_ROW_COUNT = 1024
# `check_offset` examines up to this many rows, and needs the minimum to estimate their spread.
_MAX_OFFSET_ROW_COUNT = 128
_MIN_OFFSET_ROW_COUNT = 32


class Centring(NamedTuple):
    """The origin and precision of points, fixed once so that separate pieces of input agree.

    Without `origins` the values stay as they are, integers included, as far as JAX can
    hold them.
    """

    origins: list[AnyArray] | None
    dtype: np.dtype

    @staticmethod
    def from_pilot(pilot: Table, centre: bool, others: tuple[Table, ...] = ()) -> "Centring":
        """For the sample that `pilot` comes from, precise enough for `others` too."""
        all_leaves = [leaf for table in (pilot, *others) for leaf in table.leaves]
        dtype = _select_working_dtype(all_leaves, centre=centre)
        leaves = [_widen_dtype(move_to_host(leaf)[:_ORIGIN_ROW_COUNT]) for leaf in pilot.leaves]
        sorted_leaves = [get_array_namespace(leaf).sort(leaf, axis=0) for leaf in leaves]
        for leaf, title in zip(sorted_leaves, pilot.titles, strict=True):
            _check_resolution(leaf, title, dtype, centre=centre)
        origins = [leaf[len(leaf) // 2][None] for leaf in sorted_leaves]
        return Centring(origins if centre else None, dtype)

    def check_offset(self, table: Table) -> None:
        """Reject host rows so far from the origin that rounding would make them equal."""
        if self.origins is None or is_traced(self.origins):
            return
        if not table.on_host or table.draws < _MIN_OFFSET_ROW_COUNT:
            return
        rows = table.slice_rows(0, _MAX_OFFSET_ROW_COUNT)
        for leaf, origin, title in zip(rows.leaves, self.origins, table.titles, strict=True):
            if _is_float(leaf):
                offsets = np.sort(leaf - np.asarray(origin), axis=0)
                title += ", measured from the pilot's median,"
                _check_resolution(offsets, title, self.dtype, centre=False)

    def translate_kernel(self, kernels: PyTree) -> PyTree:
        """Any kernels in a pytree, as they act on the centred points."""
        if self.origins is None:
            return kernels
        return translate_kernels(kernels, -self._join_origins())

    def untranslate_kernel(self, kernels: PyTree) -> PyTree:
        """The inverse of `translate_kernel`."""
        return kernels if self.origins is None else translate_kernels(kernels, self._join_origins())

    def _join_origins(self) -> AnyArray:
        assert self.origins is not None
        origins = move_to_host(self.origins)
        xp = get_array_namespace(*origins)
        dtype = np.longdouble if xp is np else jax.dtypes.canonicalize_dtype(float)
        return xp.concatenate([origin.astype(dtype) for origin in origins], axis=1)[0]

    def compute_points(self, table: Table) -> AnyArray:
        """The table as one (draws, d) array."""
        table = table.load_leaves()
        if self.origins is None:
            for leaf, title in zip(table.leaves, table.titles, strict=True):
                _check_range(leaf, title, self.dtype)
            parts = [leaf.astype(self.dtype) for leaf in table.leaves]
        else:
            pairs = zip(table.leaves, self.origins, strict=True)
            parts = [
                _subtract_origin(_widen_dtype(leaf), _widen_dtype(origin), self.dtype)
                for leaf, origin in pairs
            ]
        return join_columns(parts)


def _is_float(array: AnyArray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _select_working_dtype(leaves: list[AnyArray], *, centre: bool) -> np.dtype:
    if centre or any(map(_is_float, leaves)):
        is_narrow = all(_is_float(leaf) and leaf.dtype.itemsize <= 4 for leaf in leaves)
        return jax.dtypes.canonicalize_dtype(np.float32 if is_narrow else np.float64)
    dtype = np.result_type(*(leaf.dtype for leaf in leaves))
    # Differences and squares of narrow integers, such as pixels, would wrap around.
    is_narrow = dtype.kind != "b" and dtype.itemsize < 4
    return jax.dtypes.canonicalize_dtype(np.int32 if is_narrow else dtype)


def _widen_dtype(array: AnyArray) -> AnyArray:
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


def _subtract_origin(leaf: AnyArray, origin: AnyArray, dtype: np.dtype) -> AnyArray:
    """leaf - origin, rounded only after the subtraction."""
    xp = get_array_namespace(leaf, origin)
    if not _is_float(leaf) and leaf.dtype == origin.dtype:
        # The distance between two integers always fits the unsigned type.
        distance = xp.maximum(leaf, origin) - xp.minimum(leaf, origin)
        distance = distance.astype(f"u{leaf.dtype.itemsize}").astype(dtype)
        return xp.where(leaf < origin, -distance, distance)
    # An outlier may overflow to infinity, which kernels treat as very far away.
    with np.errstate(over="ignore"):
        if xp is np:
            return np.subtract(leaf, origin, out=np.empty(leaf.shape, dtype), casting="unsafe")
        nearest = origin.astype(dtype)
        return leaf.astype(dtype) - nearest - (origin - nearest.astype(origin.dtype)).astype(dtype)


def _check_resolution(pilot: AnyArray, title: str, dtype: np.dtype, *, centre: bool) -> None:
    """Reject sorted host columns whose typical values would be equal or overflow in `dtype`."""
    if not isinstance(pilot, np.ndarray) or dtype.kind != "f" or np.can_cast(pilot.dtype, dtype):
        return
    low, high = pilot[[len(pilot) // 16, -len(pilot) // 16]].astype(np.longdouble)
    width = high - low
    info = np.finfo(dtype)
    resolution = np.maximum(info.tiny, 0 if centre else info.eps * np.abs(low))
    is_unresolved = (width > 0) & ((width < 100 * resolution) | (width > info.max / 1e3))
    if is_unresolved.any():
        column = int(is_unresolved.argmax())
        raise ValueError(
            f"Column {column} of {title} lies near {low[column]:.3g} and varies by "
            f"{width[column]:.3g}, which {dtype} cannot resolve. Shift or rescale it, or "
            "enable jax_enable_x64."
        )


def _check_range(leaf: AnyArray, title: str, dtype: np.dtype) -> None:
    if not isinstance(leaf, np.ndarray) or np.can_cast(leaf.dtype, dtype) or not leaf.size:
        return
    info = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    if leaf.min() < info.min or leaf.max() > info.max:
        raise ValueError(
            f"{title} has values from {leaf.min()} to {leaf.max()}, beyond the range of {dtype}. "
            "Enable jax_enable_x64."
        )
