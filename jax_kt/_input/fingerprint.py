"""A few rows of a sample, by which a coreset recognises the sample that it was chosen from."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._backend.arrays import AnyArray
from .._validation import is_traced
from .table import Table

_ROW_COUNT = 8
# Values may differ by rounding: by these fractions of their range over the rows and of their size.
_RANGE_TOLERANCE = 0.02
_RELATIVE_TOLERANCE = 2e-5
# Another sample differs in most rows. In the same one, an invalid row may have been replaced.
_MAX_DIFFERING_ROWS = 2


def compute_fingerprint(table: Table) -> Float[AnyArray, "rows d"]:
    """Evenly spaced rows, in float32."""
    leaves = table.take_rows(_list_row_indices(table.draws)).load_leaves().leaves
    if is_traced(leaves):
        rows = jnp.concatenate([jnp.asarray(leaf, np.float32) for leaf in leaves], axis=1)
        return jax.lax.stop_gradient(rows)
    with np.errstate(over="ignore"):
        return np.concatenate([np.asarray(leaf).astype(np.float32) for leaf in leaves], axis=1)


def check_fingerprint(table: Table, fingerprint: Float[AnyArray, "rows columns"]) -> None:
    """Raise `ValueError` if `table` has other draws, or has its draws in another order."""
    expected = _sort_within_rows(fingerprint)
    actual = _sort_within_rows(compute_fingerprint(table))
    is_different = np.ones(len(actual), bool)
    if actual.shape == expected.shape:
        ranges = np.ptp(expected, axis=0)
        tolerances = _RANGE_TOLERANCE * ranges + _RELATIVE_TOLERANCE * abs(expected)
        is_different = ((abs(actual - expected) > tolerances) & (ranges > 0)).any(axis=1)
    if is_different.sum() > _MAX_DIFFERING_ROWS:
        raise ValueError(
            f"{table.label} is not the sample that the coreset was chosen from: draw "
            f"{_list_row_indices(table.draws)[is_different.argmax()]} has other values. Pass the "
            "draws that thin was given, in the same order, or pass coreset=None with indices=."
        )


def _sort_within_rows(rows: Float[AnyArray, "rows d"]) -> Float[np.ndarray, "rows d"]:
    """Sorting makes the order of the columns irrelevant."""
    return np.sort(np.nan_to_num(np.asarray(rows)).astype(float), axis=1)


def _list_row_indices(draw_count: int) -> np.ndarray:
    return ((np.arange(_ROW_COUNT) + 0.5) * draw_count / _ROW_COUNT).astype(int)
