"""The weighted sample that estimates refer to, and the runs that were made in it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._statistics.duplicates import hash_rows
from .._statistics.monte_carlo_error import DrawStructure, analyse_draws, estimate_variance_of_mean
from .coordinates import Coordinates, list_coordinates
from .nodes import select_nodes

# The number of values that are read and converted to float64 at a time.
_BLOCK_SIZE = 2**17
# The pilot sample has about this many values, within these limits on its rows.
_PILOT_SIZE = 2**18
_PILOT_ROW_LIMITS = (1024, 8192)
# The typical autocorrelation is that of at most this many columns.
_MAX_AUTOCORRELATION_COLUMNS = 16
# A chain with this many effective draws has its variance doubled, as by Student's t.
_SHORT_CHAIN_SIZE = 5
# This many runs must repeat others exactly before a function counts as deterministic.
_MIN_REPEAT_COUNT = 10


@dataclass(frozen=True)
class Population:
    """All draws of the sample.

    Attributes:
        matrix: The draws as rows. It may be on disk, so only slices and index arrays are read.
        weights: They sum to 1.
        sample_shape: (chains, draws), if the sample had those two axes.
        labels: The name of each input.
        widths: The number of columns of each input. A categorical one has several.
    """

    matrix: Any
    weights: Float[np.ndarray, " n"]
    sample_shape: tuple[int, ...]
    labels: tuple[str, ...]
    widths: tuple[int, ...]

    @property
    def dimension(self) -> int:
        return sum(self.widths)

    def read_rows(self, indices: Int[np.ndarray, " m"] | slice) -> Float[np.ndarray, "m d"]:
        return np.asarray(self.matrix[indices], float)

    def list_blocks(self) -> list[slice]:
        step = max(_BLOCK_SIZE // self.dimension, 1024)
        return [slice(start, start + step) for start in range(0, len(self.weights), step)]

    @cached_property
    def all_coordinates(self) -> list[Coordinates]:
        row_count = np.clip(_PILOT_SIZE // self.dimension, *_PILOT_ROW_LIMITS)
        pilot = select_nodes(self.weights, int(row_count))
        return list_coordinates(self.read_rows(pilot.indices), pilot.weights)

    @cached_property
    def _structure(self) -> DrawStructure:
        return analyse_draws([self.matrix], self.weights, self.sample_shape)

    @cached_property
    def typical_inflation(self) -> float:
        """`compute_inflation` for a function that is not known: the mean over the columns."""
        step = -(-self.dimension // _MAX_AUTOCORRELATION_COLUMNS)
        transform_rows = self.all_coordinates[0].transform_rows
        blocks = (transform_rows(self.read_rows(block)) for block in self.list_blocks())
        columns = np.hstack([block.T[::step].astype(np.float32, order="C") for block in blocks])
        return max(self.compute_inflation(columns), 1.0)

    def compute_inflation(self, all_series: Float[np.ndarray, "k n"]) -> float:
        """The variance of the series' sample means, over that for independent draws.

        It is raised for a short chain, whose estimated autocorrelation is itself uncertain.
        """
        variance = 0.0
        independent_variance = 0.0
        for row in all_series:
            series = row.astype(float)
            variance += estimate_variance_of_mean(series[:, None], self._structure)[0]
            series -= self.weights @ series
            series *= self.weights
            independent_variance += series @ series
        if independent_variance <= 0:
            return 1.0
        inflation = float(variance / independent_variance)
        # Independent draws have an inflation of 1, and nothing to correct.
        inverse_effective_size = max(inflation - 1, 0) * float(self.weights @ self.weights)
        return inflation * (1 + min(_SHORT_CHAIN_SIZE * inverse_effective_size, 1))


class Runs(NamedTuple):
    """The distinct runs, in a fixed pseudo-random order.

    Attributes:
        weights: The weight in the sample of the draws whose value each run gives exactly.
        remaining_weights: The sample's weights, with 0 for each draw that was run.
        quadrature_weights: If the runs are a coreset, the weight of the remaining draws that each
            run represents.
    """

    indices: Int[np.ndarray, " m"]
    rows: Float[np.ndarray, "m d"]
    values: Float[np.ndarray, "m k"]
    weights: Float[np.ndarray, " m"]
    squared_weights: Float[np.ndarray, " m"]
    remaining_weights: Float[np.ndarray, " n"]
    quadrature_weights: Float[np.ndarray, " m"] | None


def collect_runs(
    population: Population,
    indices: Int[np.ndarray, " rows"],
    values: Float[np.ndarray, "rows k"],
    coreset_weights: Float[np.ndarray, " rows"] | None,
) -> Runs:
    """Merge runs that have the same inputs and values.

    A repeated run would predict itself, and so hide the surrogate's error. Equal inputs with
    different values stay separate, as they show noise. If many repeats show that there is no
    noise, a run also gives the value at every draw that equals its own.
    """
    rows = population.read_rows(indices)
    keys = [row.tobytes() + value.tobytes() for row, value in zip(rows, values, strict=True)]
    # The surrogate may use only the first runs, so those must not be the first draws.
    order = np.lexsort((values[:, 0], indices))
    order = order[np.random.default_rng(0).permutation(len(order))]
    first_rows: dict[bytes, int] = {}
    for row_index in order:
        first_rows.setdefault(keys[row_index], row_index)
    run_indices = {key: run_index for run_index, key in enumerate(first_rows)}
    run_of_row = np.array([run_indices[key] for key in keys])
    distinct = np.array(list(first_rows.values()))

    draw_weights = population.weights[indices]
    row_weights = draw_weights / np.bincount(indices)[indices]
    weights = np.bincount(run_of_row, row_weights)
    remaining_weights = population.weights.copy()
    remaining_weights[indices] = 0
    quadrature_weights = None
    if coreset_weights is not None:
        quadrature_weights = np.bincount(run_of_row, coreset_weights / coreset_weights.sum())
        quadrature_weights -= weights
    runs = Runs(
        indices=indices[distinct],
        rows=rows[distinct],
        values=values[distinct],
        weights=weights,
        squared_weights=np.bincount(run_of_row, row_weights * draw_weights),
        remaining_weights=remaining_weights,
        quadrature_weights=quadrature_weights,
    )
    if _is_deterministic(runs.rows, runs.values, len(np.unique(indices))):
        return assign_copies(population, runs)
    return runs


def assign_copies(population: Population, runs: Runs) -> Runs:
    """Give each run the weight of the draws that equal its own, such as rejected moves."""
    copies, run_of_copy = _find_copies(population, runs.rows)
    copy_weights = runs.remaining_weights[copies]
    added_weights = np.bincount(run_of_copy, copy_weights, len(runs.rows))
    added_squares = np.bincount(run_of_copy, copy_weights**2, len(runs.rows))
    remaining_weights = runs.remaining_weights.copy()
    remaining_weights[copies] = 0
    quadrature_weights = runs.quadrature_weights
    if quadrature_weights is not None:
        quadrature_weights = quadrature_weights - added_weights
    return runs._replace(
        weights=runs.weights + added_weights,
        squared_weights=runs.squared_weights + added_squares,
        remaining_weights=remaining_weights,
        quadrature_weights=quadrature_weights,
    )


def _is_deterministic(
    rows: Float[np.ndarray, "m d"], values: Float[np.ndarray, "m k"], draw_count: int
) -> bool:
    """Whether most of `draw_count` runs repeated one of the m distinct runs, and none differed."""
    if draw_count - len(rows) < max(_MIN_REPEAT_COUNT, len(rows)):
        return False
    return len(np.unique(rows, axis=0)) == len(rows) and bool((values != values[0]).any())


def _find_copies(
    population: Population, run_rows: Float[np.ndarray, "m d"]
) -> tuple[Int[np.ndarray, " copies"], Int[np.ndarray, " copies"]]:
    """The draws that equal one of `run_rows`, and which one each equals."""
    run_hashes = hash_rows([run_rows])
    order = np.argsort(run_hashes)
    copies = []
    run_of_copy = []
    for block in population.list_blocks():
        rows = population.read_rows(block)
        hashes = hash_rows([rows])
        nearest = order[np.searchsorted(run_hashes[order], hashes).clip(max=len(order) - 1)]
        candidates = np.flatnonzero(run_hashes[nearest] == hashes)
        matches = candidates[(rows[candidates] == run_rows[nearest[candidates]]).all(axis=1)]
        copies.append(block.start + matches)
        run_of_copy.append(nearest[matches])
    return np.concatenate(copies), np.concatenate(run_of_copy)
