"""Draws as matrices with named columns."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr
from jaxtyping import Array, Int

from .._backend.arrays import AnyArray, get_array_namespace
from .._backend.sharding import gather_rows, gather_shards
from .._validation import DeferredChecks, is_traced, require
from .layout import DrawLayout
from .row_labels import RowLabels
from .schema import Schema

# The number of elements that the host reads, widens or checks at a time.
BLOCK = 2**22


class Table(NamedTuple):
    """The variables of a container, each a matrix of shape (draws, columns) in its own dtype.

    Leaves that are not pinned to a device stay on the host, where working on them compiles
    nothing, and those on disk are read only as far as they are indexed.
    """

    leaves: list[Any]
    names: Schema
    label: str
    sample_shape: tuple[int, ...] = ()
    """The container's (chains, draws), if it had those two axes."""
    row_labels: RowLabels = ()
    """The container's, to which weights, scores and other values are aligned."""

    @property
    def draws(self) -> int:
        return len(self.leaves[0])

    @property
    def widths(self) -> list[int]:
        return [leaf.shape[1] for leaf in self.leaves]

    @property
    def dimension(self) -> int:
        return sum(self.widths)

    @property
    def layout(self) -> DrawLayout:
        return DrawLayout(self.draws, self.sample_shape, self.names)

    @property
    def on_host(self) -> bool:
        return get_array_namespace(*self.leaves) is np

    @property
    def titles(self) -> list[str]:
        """The name of each leaf in error messages."""
        return [self.label + keystr(variable.path) for variable in self.names.variables]

    @property
    def labels(self) -> list[str]:
        """The name of each column in reports and plots."""
        return [label for variable in self.names.variables for label in variable.format_labels()]

    def map_leaves(self, function: Callable[[Any], AnyArray]) -> "Table":
        return self._replace(leaves=[function(leaf) for leaf in self.leaves])

    def load_leaves(self) -> "Table":
        """The table in memory, and not split over devices."""
        return self.map_leaves(
            lambda leaf: gather_shards(leaf) if isinstance(leaf, jax.Array) else leaf[:]
        )

    def slice_rows(self, start: int, stop: int) -> "Table":
        return self.map_leaves(lambda leaf: leaf[start:stop])

    def iterate_blocks(self) -> Iterator[tuple[int, "Table"]]:
        """The first row index and the rows of each block that the host should hold at once."""
        if not self.on_host:
            return iter([(0, self)])
        step = count_block_rows(self.dimension)
        starts = range(0, self.draws, step)
        return ((start, self.slice_rows(start, start + step)) for start in starts)

    def take_rows(self, rows: Int[Any, " m"]) -> "Table":
        table = self._replace(sample_shape=(), row_labels=())
        if is_traced(rows):
            return table.map_leaves(lambda leaf: gather_rows(move_to_device(leaf), rows))
        return table.map_leaves(lambda leaf: gather_rows(leaf, np.asarray(rows)))

    def take_pilot(self) -> "Table":
        return self.take_rows(select_pilot_rows(self.draws, self.dimension))

    def compute_extremes(self) -> "Table":
        """Rows that include the minimum and the maximum of each column."""
        xp = get_array_namespace(*self.leaves)
        block_extremes = [
            [xp.stack([leaf.min(axis=0), leaf.max(axis=0)]) for leaf in block.leaves]
            for _, block in self.iterate_blocks()
        ]
        leaves = [xp.concatenate(parts) for parts in zip(*block_extremes, strict=True)]
        return self._replace(leaves=leaves)

    def require_finite(self) -> DeferredChecks:
        deferred_checks = []
        for start, block in self.iterate_blocks():
            for leaf, title in zip(block.leaves, self.titles, strict=True):
                if isinstance(leaf, jax.Array):
                    is_finite = jnp.isfinite(leaf)
                else:
                    is_finite = np.isfinite(leaf[:])
                if is_traced(is_finite):
                    deferred_checks += require(is_finite, f"{title} contains NaN or inf.")
                elif not is_finite.all():
                    row = start + int(is_finite.all(axis=1).argmin())
                    raise ValueError(
                        f"{title} must be finite, but row {row} contains NaN or inf, "
                        "or a missing value."
                    )
        return deferred_checks


def select_pilot_rows(
    draw_count: int, dimension: int, pilot_size: int | None = None
) -> Int[np.ndarray, " pilot"]:
    """Row indices from all over the input, in random order."""
    pilot_size = pilot_size or int(np.clip(2**17 // dimension, 128, 1024))
    generator = np.random.default_rng(0)
    rows = generator.choice(draw_count, min(draw_count, pilot_size), replace=False)
    return generator.permutation(np.resize(rows, pilot_size))


def join_columns(matrices: list[AnyArray]) -> AnyArray:
    """The matrices side by side. A single one is not copied."""
    if len(matrices) == 1:
        return matrices[0]
    return get_array_namespace(*matrices).concatenate(matrices, axis=1)


def count_block_rows(column_count: int) -> int:
    """The number of rows that the host reads, widens or checks at a time."""
    return max(BLOCK // max(column_count, 1), 1)


def move_to_device(leaf: Any) -> Array:
    return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf[:])
