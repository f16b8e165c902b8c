"""How work is cut into tiles on each platform."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from . import interrupts
from .progress import display
from .xla_workarounds import find_first_index, find_minimum_and_index, gather_one_each


class RowMinima(NamedTuple):
    """The minimum of each row of a batch of matrices."""

    values: Float[Array, "batch rows"]
    indices: Int[Array, "batch rows"] | None
    """The column of each minimum, or None if that has not been computed."""
    matrices: Float[Array, "batch rows columns"]

    def find_indices(self, rows: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """The column of the minimum in one row of each matrix."""
        if self.indices is not None:
            return gather_one_each(self.indices, rows)
        return find_first_index(
            gather_one_each(self.matrices, rows), gather_one_each(self.values, rows)
        )


@dataclasses.dataclass(frozen=True)
class BackendConfig:
    """Tile shapes and workarounds. They change speed and rounding, never the guarantees."""

    tile_size: int = 512
    """Side of a square tile. Tiles of other shapes have about the same area."""
    decisions_per_tile: int = 64
    """Sequential decisions, pairs or signs, that share one tile."""
    swap_lookahead: int = 2
    """Slots that KT-swap examines in one step."""
    max_exact_dimension: int = 0
    """Up to this dimension, tiles always take the kernel's exact form, with no branch."""
    max_exact_row_dimension: int = 16
    """The same for tiles of one or two rows, where a matrix product gains little."""
    min_part_size: int = 256
    """The fewest points in a part of a large coreset. Small parts need less arithmetic."""
    max_window_size: int = 0
    """Points of one level that Compress may halve at once; if 0, one loop serves all levels."""
    max_batch_bytes: int = 0
    """Memory for problems that `vmap` runs side by side. A CPU is busy with one, and branches."""
    unroll: int = 1
    """Steps of a sequential loop that are compiled as one."""
    is_accelerator: bool = False
    """Whether to do more arithmetic for fewer launches, and never to ask the host for a branch."""
    progress: bool = False
    """Whether loops report to the progress bar."""
    is_interruptible: bool = False
    """Whether loops call back to Python, where Ctrl-C can end them."""

    @property
    def tile_area(self) -> int:
        return self.tile_size**2

    def report_progress(self, label: str, total: ArrayLike) -> None:
        """Report, from compiled code, that one more of a loop's `total` steps has begun."""
        if self.progress:
            jax.debug.callback(partial(display.update_bar, label), total)
        elif self.is_interruptible:
            jax.debug.callback(interrupts.raise_if_interrupted)

    def prevent_fusion(self, compute: Callable[[], Any], data: PyTree) -> Any:
        """`compute()`, in a branch on `data` that is always taken but that XLA cannot remove.

        Its CPU back end would otherwise fuse the work with the slices and gathers around it,
        which repeats it and stops it vectorising.
        """
        if self.is_accelerator:
            return compute()
        never = jnp.abs(1.0 * jax.tree.leaves(data)[0].ravel()[0]) < -1
        # One trace serves for the shapes too.
        compute = jax.jit(compute)
        return lax.cond(never, lambda: jax.tree.map(jnp.zeros_like, compute.eval_shape()), compute)

    def map_row_tiles(self, function: Callable[[Array], PyTree], rows: Array) -> PyTree:
        """`function(rows)`, for a costly function of each row by itself.

        A CPU takes one tile at a time, so that the intermediate values stay in its cache.
        """
        if self.is_accelerator:
            return function(rows)
        tile_length = min(
            max(self.tile_area // (4 * rows.shape[1]) // 64 * 64 + 16, 272), len(rows)
        )

        @jax.jit
        def compute_tile(tile: Array) -> PyTree:
            # XLA vectorises along the rows only if it writes the result transposed.
            columns = self.prevent_fusion(lambda: jax.tree.map(jnp.transpose, function(tile)), tile)
            return jax.tree.map(jnp.transpose, columns)

        def write_tile(index: Array, outputs: PyTree) -> PyTree:
            # Both slices are clamped, so the last tile overlaps the one before.
            start = index * tile_length
            tiles = compute_tile(lax.dynamic_slice_in_dim(rows, start, tile_length))
            write_leaf = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(write_leaf, outputs, tiles)

        if tile_length == len(rows):
            return compute_tile(rows)
        outputs = jax.tree.map(
            lambda tile: jnp.zeros((len(rows), *tile.shape[1:]), tile.dtype),
            compute_tile.eval_shape(rows[:tile_length]),
        )
        return lax.fori_loop(0, -(-len(rows) // tile_length), write_tile, outputs)

    def get_cache_padding(self, width: int) -> int:
        """Padding for rows of `width` floats, so that they fall in different sets of a CPU's cache.

        Without it, a loop that reads dozens of rows together can run four times slower.
        """
        return 16 if width % 256 == 0 and not self.is_accelerator else 0

    def sort_indices_descending(self, values: Float[Any, " n"]) -> Int[Any, " n"]:
        """XLA sorts slowly on a CPU, so it first checks whether the values are in order already."""
        if isinstance(values, np.ndarray):
            return np.argsort(-values, kind="stable")
        sort_indices = partial(jnp.argsort, -values, dtype=jnp.int32)
        if self.is_accelerator:
            return sort_indices()
        keep_order = partial(jnp.arange, len(values), dtype=jnp.int32)
        return lax.cond(jnp.all(values[1:] <= values[:-1]), keep_order, sort_indices)

    def find_row_minima(self, matrices: Float[Array, "batch rows columns"]) -> RowMinima:
        """A GPU finds each minimum and its index in one launch. A CPU vectorises only the first,
        so it makes a second pass over just the rows whose index is needed.
        """
        if self.is_accelerator:
            minima, indices = find_minimum_and_index(matrices)
            return RowMinima(minima, indices, matrices)
        return RowMinima(matrices.min(axis=-1), None, matrices)


CPU = BackendConfig()
# Every loop iteration costs kernel launches, and every branch a wait for the host.
ACCELERATOR = BackendConfig(
    tile_size=8192,
    decisions_per_tile=256,
    swap_lookahead=32,
    max_exact_dimension=64,
    max_exact_row_dimension=2**31,
    min_part_size=2048,
    # Each of these points takes about 4 kB.
    max_window_size=2**19,
    max_batch_bytes=4_500_000_000,
    unroll=16,
    is_accelerator=True,
)
