"""A Gram matrix that is computed in tiles, on demand."""

import math
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from .._backend.arrays import get_array_namespace, get_value_dtype
from .._backend.config import BackendConfig
from .._kernels.base import (
    AbstractTiledKernel,
    Columns,
    Kernel,
    Rows,
    convert_to_tiled_kernel,
    transpose_features,
)


class GramOperator(eqx.Module):
    """A kernel and its features of some points. Tiles are addressed by point indices."""

    kernel: AbstractTiledKernel
    features: Rows
    needs_exact_tiles: Bool[Array, ""]
    dimension: int = eqx.field(static=True)
    backend: BackendConfig = eqx.field(static=True)
    dtype: jnp.dtype = eqx.field(static=True)

    def __init__(
        self,
        kernel: Kernel,
        points: Shaped[Any, "n d"],
        backend: BackendConfig,
        tolerance: float = 1e-6,
    ):
        """`tolerance` is the rounding error that a kernel value may have for the sake of speed."""
        self.kernel = convert_to_tiled_kernel(kernel)
        if self.kernel.has_costly_features and isinstance(points, jax.Array):
            self.features = backend.map_row_tiles(
                lambda rows: self.kernel.compute_features(rows), points
            )
        else:
            self.features = self.kernel.compute_features(points)
        tile_error = self.kernel.estimate_tile_error(self.features)
        self.needs_exact_tiles = get_array_namespace(tile_error).asarray(tile_error > tolerance)
        self.dimension = points.shape[1]
        self.backend = backend
        self.dtype = get_value_dtype(points)

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.features)[0])

    def select_points(self, indices: Int[Array, " m"]) -> "GramOperator":
        return eqx.tree_at(lambda operator: operator.features, self, self.gather_rows(indices))

    def gather_rows(self, indices: Int[Array, "*batch m"]) -> Rows:
        return jax.tree.map(lambda leaf: leaf.at[indices].get(mode="clip"), self.features)

    def gather_columns(self, indices: Int[Array, "*batch m"]) -> Columns:
        """Points laid out for the long side of a tile, worth keeping across a loop."""
        return transpose_features(self.gather_rows(indices))

    def compute_rows(
        self, indices: Int[Array, "*batch r"], columns: Columns
    ) -> Float[Array, "*batch r c"]:
        """The kernel between the points at `indices` and `columns`."""
        if indices.ndim > 1:
            return jax.vmap(self.compute_rows)(indices, columns)
        return self.compute_tile(self.gather_rows(indices), columns)

    def compute_submatrix(self, indices: Int[Array, "*batch m"]) -> Float[Array, "*batch m m"]:
        return self.compute_rows(indices, self.gather_columns(indices))

    def compute_matrix(self) -> Float[Array, "n n"]:
        return self.compute_tile(self.features, transpose_features(self.features))

    def compute_large_matrix(self) -> Float[Array, "n n"]:
        """In bands of rows, so that the kernel's intermediate values stay small."""
        if self.kernel.has_fused_tile(self.dimension):
            return self.compute_matrix()
        length = len(self)
        band_count = math.gcd(length, 1 << (length**2 // (8 * self.backend.tile_area)).bit_length())
        columns = transpose_features(self.features)
        bands = jax.tree.map(
            lambda leaf: leaf.reshape(band_count, -1, leaf.shape[1]), self.features
        )
        matrix = jax.lax.map(lambda rows: self.compute_tile(rows, columns), bands)
        return matrix.reshape(length, length)

    def compute_tile(self, rows: Rows, columns: Columns) -> Float[Array, "r c"]:
        backend = self.backend
        has_few_rows = len(jax.tree.leaves(rows)[0]) <= 2
        limit = backend.max_exact_row_dimension if has_few_rows else backend.max_exact_dimension
        exact = self.dimension <= limit or self.needs_exact_tiles
        if exact is True or not self.kernel.loops_over_coordinates:
            return self.kernel.compute_tile(rows, columns, exact).astype(self.dtype)
        width = jax.tree.leaves(columns)[0].shape[1]
        padding = [(0, 0), (0, backend.get_cache_padding(width))]
        columns = jax.tree.map(lambda leaf: jnp.pad(leaf, padding), columns)
        compute_padded_tile = partial(self.kernel.compute_tile, rows, columns, exact)
        tile = backend.prevent_fusion(compute_padded_tile, self.features)
        return tile[:, :width].astype(self.dtype)

    def compute_diagonal(self) -> Float[Array, " n"]:
        return self.kernel.compute_diagonal(self.features).astype(self.dtype)
