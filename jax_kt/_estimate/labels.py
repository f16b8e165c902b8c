"""Match the rows of labelled values to the runs, which may have finished in any order."""

import collections
import itertools
from typing import Any

import numpy as np
from jaxtyping import Int

from .._input.containers import read_row_labels
from .._input.layout import DrawLayout
from .layout import get_container_kind, get_xarray_group


def list_row_labels(container: Any, name: str, layout: DrawLayout) -> list[Any]:
    """The label of each row of a pandas or xarray object. It is empty if there are none."""
    if get_container_kind(container) in ("DataArray", "Dataset"):
        coordinates = get_xarray_group(container).coords
        # `take` records here where each row was among the sample's chains and draws.
        names = sorted(each for each in map(str, coordinates) if each.startswith("source_"))
        sources = [coordinates[each] for each in names]
        if sources := [each.to_numpy() for each in sources if each.shape == (layout.draw_count,)]:
            return list(zip(*(source.tolist() for source in sources), strict=True))
    indexes = read_row_labels(container, name, layout)
    if not indexes or any(index is None for index in indexes):
        return []
    ticks = [index.tolist() for index in indexes]
    return ticks[0] if len(ticks) == 1 else list(itertools.product(*ticks))


def find_run_rows(
    labels: list[Any], run_labels: list[Any], indices: Int[np.ndarray, " rows"], name: str
) -> Int[np.ndarray, " rows"]:
    """For each run, its row among values that have `labels`.

    Rows are matched by label if they carry the runs' labels, or the draws' indices. Rows with
    unrelated labels, such as a default index, are matched by position.
    """
    for expected in (run_labels, indices.tolist()):
        if labels == expected:
            break
        if collections.Counter(labels) == collections.Counter(expected):
            return _match_labels(labels, expected, indices, name)
    else:
        _check_labels_are_unrelated(labels, run_labels, name)
    return np.arange(len(indices))


def _match_labels(
    labels: list[Any], expected: list[Any], indices: Int[np.ndarray, " rows"], name: str
) -> Int[np.ndarray, " rows"]:
    advice = "Put the rows in the order of the indices, and pass them as NumPy arrays."
    if labels == list(range(len(labels))):
        raise ValueError(
            f"{name} is labelled 0 to {len(labels) - 1}, which may count its rows or be the labels "
            f"of the runs in another order. {advice}"
        )
    if len(set(zip(expected, indices.tolist(), strict=True))) > len(set(expected)):
        raise ValueError(
            f"{name} has the row labels of the runs in another order, but different draws share "
            f"a label, so the rows cannot be matched. {advice}"
        )
    rows_by_label = collections.defaultdict(list)
    for row, label in enumerate(labels):
        rows_by_label[label].append(row)
    return np.array([rows_by_label[label].pop() for label in expected])


def _check_labels_are_unrelated(labels: list[Any], run_labels: list[Any], name: str) -> None:
    shared = set(labels) & set(run_labels)
    # What is left of a default index can share labels with a short sample by coincidence.
    is_row_count = all(isinstance(label, int) and label < 2 * len(labels) for label in labels)
    if len(shared) > len(labels) / 2 and not is_row_count:
        missing = next((label for label in run_labels if label not in shared), None)
        problem = "repeats some of them" if missing is None else f"has no row labelled {missing!r}"
        raise ValueError(
            f"{name} has the row labels of {len(shared)} of the {len(labels)} runs, but {problem}. "
            "Pass indices= to say which draws the rows belong to."
        )
