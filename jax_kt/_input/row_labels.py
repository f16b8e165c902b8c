"""Match the rows of weights, scores and other values to a sample's, by pandas or xarray labels."""

from typing import Any

import numpy as np
from jaxtyping import Int

RowLabels = tuple[Any, ...]
"""For each axis of draws, a `pandas.Index`, or None if the axis has no labels."""


def find_row_order(
    labels: RowLabels, sample_labels: RowLabels, draw_shape: tuple[int, ...], label: str
) -> Int[np.ndarray, " n"] | None:
    """For each draw of the sample, its row among the values, or None if they are in one order.

    Args:
        labels: Those of the values, which `label` names in error messages.
        draw_shape: The length of each of the sample's axes of draws.
    """
    if not len(labels) == len(sample_labels) == len(draw_shape):
        return None
    orders = [
        _find_axis_order(index, sample_index, label)
        for index, sample_index in zip(labels, sample_labels, strict=True)
    ]
    if all(order is None for order in orders):
        return None
    rows = np.arange(np.prod(draw_shape)).reshape(draw_shape)
    for axis, order in enumerate(orders):
        rows = rows if order is None else rows.take(order, axis=axis)
    return rows.ravel()


def merge_row_labels(labels_by_title: dict[str, RowLabels]) -> RowLabels:
    """The labels of a pytree, whose labelled leaves must have their rows in one order."""
    if not labels_by_title:
        return ()
    (first_title, first_labels), *others = labels_by_title.items()
    for title, labels in others:
        if len(labels) == len(first_labels) and any(map(_do_labels_conflict, labels, first_labels)):
            raise ValueError(
                f"{title} and {first_title} share row labels, but not in the same rows. Join them "
                "into one frame or dataset, or pass NumPy arrays to match the rows by position."
            )
    return first_labels


def _find_axis_order(index: Any, sample_index: Any, label: str) -> Int[np.ndarray, " n"] | None:
    if not _do_labels_conflict(index, sample_index):
        return None
    if not _has_same_labels(index, sample_index):
        problem = "only some of the row labels of the sample"
    elif not index.is_unique:
        problem = "the row labels of the sample in another order, but some labels repeat"
    elif any(_counts_rows(each) and each.name is None for each in (index, sample_index)):
        problem = (
            "the row labels of the sample in another order, but one of the two has a default "
            "index, which may only count its rows"
        )
    else:
        return index.get_indexer(sample_index)
    raise ValueError(
        f"{label} has {problem}. To match the rows by label, select the sample's labels first, as "
        "in values.loc[samples.index]. To match them by position, pass values.to_numpy()."
    )


def _do_labels_conflict(first: Any, second: Any) -> bool:
    """Whether matching by label and matching by position could pair different rows."""
    if first is None or second is None or first.equals(second):
        return False
    # Other checks report unequal lengths.
    if len(first) != len(second) or first.nlevels != second.nlevels:
        return False
    if _has_same_labels(first, second):
        return True
    # After rows are dropped or chains are joined, a new index shares labels by coincidence.
    if _counts_rows(first) or _counts_rows(second):
        return False
    return bool(first.isin(second).any())


def _has_same_labels(first: Any, second: Any) -> bool:
    return bool(first.isin(second).all() and second.isin(first).all())


def _counts_rows(index: Any) -> bool:
    """Whether `index` is 0, 1, 2 and so on."""
    return index.nlevels == 1 and np.array_equal(index, np.arange(len(index)))
