"""Read draws with their scores from host arrays, files, device arrays or shards.

The numerical functions of this package take a `BackendConfig` first, and are written against the
array namespace. `run_generic` calls them on NumPy arrays, and compiles them for JAX arrays.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, PyTree

from .._backend.arrays import AnyArray, get_array_namespace, pad_rows, plan_tiles
from .._backend.config import CPU, BackendConfig
from .._backend.control_flow import map_leading_axis
from .._backend.dispatch import run_nondifferentiable
from .._backend.sharding import get_row_sharding, run_on_shards
from .._input.centring import Centring
from .._input.table import Table
from .._validation import is_traced
from .scores import build_score_matrix

T = TypeVar("T")
# The number of values in one tile of draws on a CPU, and the range of its length in draws.
_TILE_VALUE_COUNT = 2**16
_TILE_LENGTH_RANGE = (256, 4096)
_ACCELERATOR_TILE_FACTOR = 32


class ScoredDraws(NamedTuple):
    """Draws in columns, so that operations on them vectorise in any dimension."""

    points: Float[AnyArray, "d n"]
    scores: Float[AnyArray, "d n"]
    weights: Float[AnyArray, " n"]

    @property
    def xp(self) -> Any:
        return get_array_namespace(*self)

    def select_draws(self, indices: Int[AnyArray, " m"]) -> "ScoredDraws":
        return ScoredDraws(*(self.xp.take(array, indices, axis=-1) for array in self))


class PassResult(NamedTuple):
    """What a function of some draws returns to a pass over the whole sample."""

    per_draw: PyTree
    """Vectors with one entry for each draw, which are concatenated."""
    totals: PyTree
    """Sums over the draws, which are added. Draws of weight zero must not change them."""


class _Shard(NamedTuple):
    """The rows that one device holds."""

    table_leaves: list[Any]
    score_leaves: list[Any]
    weights: Float[AnyArray, " n"]


TileFunction = Callable[[Any, ScoredDraws], PassResult]


def run_generic(function: Callable[..., T], *arguments: Any) -> T:
    """Run `function(backend, *arguments)`, without compiling if all arrays are NumPy's."""
    if get_array_namespace(*jax.tree.leaves(arguments)) is jnp:
        return run_nondifferentiable(function, *arguments)
    # Outliers overflow and are then clipped, as under JAX, which does not warn.
    with np.errstate(all="ignore"):
        return function(CPU, *arguments)


class DrawReader(NamedTuple):
    """Reads a few rows of a sample, or passes over all of them without gathering them."""

    table: Table
    scores: Table
    centring: Centring

    def read_rows(
        self, indices: Int[AnyArray, " m"], weights: Float[AnyArray, " n"]
    ) -> ScoredDraws:
        points = self.centring.compute_points(self.table.take_rows(indices))
        scores = build_score_matrix(self.scores.take_rows(indices))
        return run_generic(_convert_rows, points, scores, weights, indices)

    def run_pass(
        self, function: TileFunction, parameters: Any, weights: Float[AnyArray, " n"]
    ) -> PassResult:
        """Apply `function(parameters, draws)` to all draws, one tile at a time."""
        if sharding := get_row_sharding(self.table.leaves):
            arrays = _Shard(self.table.leaves, self.scores.leaves, weights)
            empty_reader = self._replace_leaves([], [])
            return run_on_shards(_run_shard, sharding, arrays, empty_reader, function, parameters)
        if is_traced((parameters, weights)) or not self.table.on_host:
            return self._run_block(function, parameters, weights)
        results = []
        for start, block in self.table.iterate_blocks():
            stop = start + block.draws
            reader = self._replace(table=block, scores=self.scores.slice_rows(start, stop))
            result = reader._run_block(function, parameters, weights[start:stop])
            results.append(jax.device_get(result))
        return _merge_results(results)

    def _run_block(self, function: TileFunction, parameters: Any, weights: AnyArray) -> PassResult:
        points = self.centring.compute_points(self.table)
        scores = build_score_matrix(self.scores)
        return run_generic(_run_tiles, function, parameters, points, scores, weights)

    def _replace_leaves(self, table_leaves: list[Any], score_leaves: list[Any]) -> "DrawReader":
        return self._replace(
            table=self.table._replace(leaves=table_leaves),
            scores=self.scores._replace(leaves=score_leaves),
        )


def _convert_to_columns(
    points: Float[AnyArray, "n d"], scores: Float[AnyArray, "n d"], weights: Float[AnyArray, " n"]
) -> ScoredDraws:
    xp = get_array_namespace(points, scores, weights)
    # Centring can overflow to infinity, and the difference of two infinities would be NaN.
    limit = float(np.finfo(points.dtype).max) / 4
    return ScoredDraws(
        points=points.T.copy().clip(-limit, limit),
        scores=xp.asarray(scores.T.copy(), points.dtype).clip(-limit, limit),
        weights=xp.asarray(weights, points.dtype),
    )


def _convert_rows(
    backend: BackendConfig,
    points: Float[AnyArray, "m d"],
    scores: Float[AnyArray, "m d"],
    all_weights: Float[AnyArray, " n"],
    indices: Int[AnyArray, " m"],
) -> ScoredDraws:
    xp = get_array_namespace(all_weights, indices)
    return _convert_to_columns(points, scores, xp.asarray(all_weights)[indices])


def _run_tiles(
    backend: BackendConfig,
    function: TileFunction,
    parameters: Any,
    points: Float[AnyArray, "n d"],
    scores: Float[AnyArray, "n d"],
    weights: Float[AnyArray, " n"],
) -> PassResult:
    xp = get_array_namespace(points, scores, weights, *jax.tree.leaves(parameters))
    row_count, dimension = points.shape
    max_length = int(np.clip(_TILE_VALUE_COUNT // dimension, *_TILE_LENGTH_RANGE))
    if backend.is_accelerator:
        max_length *= _ACCELERATOR_TILE_FACTOR
    tile_count, tile_length = plan_tiles(row_count, max_length)
    padded_count = tile_count * tile_length
    tiles = [
        array.reshape(tile_count, tile_length, *array.shape[1:])
        for array in (
            pad_rows(points, padded_count),
            pad_rows(scores, padded_count),
            xp.pad(weights, (0, padded_count - row_count)),
        )
    ]
    stacked = map_leading_axis(
        xp, lambda tile: function(parameters, _convert_to_columns(*tile)), tiles
    )
    return PassResult(
        per_draw=jax.tree.map(lambda leaf: leaf.reshape(-1)[:row_count], stacked.per_draw),
        totals=jax.tree.map(lambda leaf: leaf.sum(axis=0), stacked.totals),
    )


def _merge_results(results: list[PassResult]) -> PassResult:
    per_draw, totals = zip(*results, strict=True)
    return PassResult(
        per_draw=jax.tree.map(lambda *parts: np.concatenate(parts), *per_draw),
        totals=jax.tree.map(lambda *parts: np.sum(parts, axis=0), *totals),
    )


def _run_shard(
    axes: tuple[str, ...],
    shard: _Shard,
    empty_reader: DrawReader,
    function: TileFunction,
    parameters: Any,
) -> PassResult:
    reader = empty_reader._replace_leaves(shard.table_leaves, shard.score_leaves)
    result = reader._run_block(function, parameters, shard.weights)
    return PassResult(
        per_draw=lax.all_gather(result.per_draw, axes, tiled=True),
        totals=lax.psum(result.totals, axes),
    )
