"""Halve the input to a pool, and measure the pool's error against every input point."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from ..._backend.arrays import get_array_namespace, move_to_host
from ..._backend.config import BackendConfig
from ..._backend.dispatch import run_stage
from ..._backend.threads import limit_blas_threads
from ..._backend.xla_workarounds import make_indices
from ..._kernels.base import Kernel, convert_to_tiled_kernel
from ..._linalg.gram_operator import GramOperator
from ..._statistics.resampling import Slots, count_halving_levels
from ..._summary.pool import Pool, Summary
from ..._summary.projection import ProjectedError
from ..._summary.subset import (
    WeightedSubset,
    arrange_for_halving,
    halve_slots,
    make_fixed_permutation,
    subtract_slots,
)
from ..._validation import is_traced
from .config import AutoConfig


def build_pool(
    backend: BackendConfig,
    *,
    key: PRNGKeyArray,
    summary: Summary,
    capacity: int,
    config: AutoConfig,
) -> Pool:
    """The pool for a coreset of up to `capacity` points."""
    measure = summary.measure.pad_to_bucket()
    subset = move_to_host(WeightedSubset.from_measure(measure)).scale_to_total(1)
    points = measure.points
    if summary.kept_points is not None:
        xp = get_array_namespace(points, summary.kept_points)
        points = xp.concatenate([points, summary.kept_points])

    pool_limit = config.get_pool_limit(capacity, dimension=points.shape[1])
    level_count = count_halving_levels(len(measure), pool_limit)
    if level_count == 0 and capacity <= config.max_single_part_size:
        return Pool(_build_operator(backend, measure.kernel, points), subset, error=None)

    slots = arrange_for_halving(
        subset,
        block_size=config.block_size,
        level_count=level_count,
        has_even_weights=measure.has_even_weights or level_count == 0,
        backend=backend,
    )
    pool = run_stage(
        _halve_to_pool,
        backend,
        key=key,
        kernel=measure.kernel,
        points=points,
        target_weights=subset.corrected_weights,
        slots=slots,
        level_count=level_count,
        block_size=config.block_size,
        landmark_count=config.landmark_count,
    )
    return pool._replace(subset=move_to_host(pool.subset))


def _build_operator(
    backend: BackendConfig, kernel: Kernel, points: Shaped[Any, "n d"]
) -> GramOperator:
    """NumPy computes the features of a short sample in less time than XLA takes to compile."""
    is_on_host = isinstance(points, np.ndarray) and not is_traced(kernel)
    if not (is_on_host and convert_to_tiled_kernel(kernel).supports_numpy):
        return run_stage(_compute_features, backend, kernel=kernel, points=points)
    # Outliers may overflow before they are clipped.
    with np.errstate(over="ignore", under="ignore"), limit_blas_threads():
        return GramOperator(jax.device_get(kernel), points, backend)


def _compute_features(
    backend: BackendConfig, *, kernel: Kernel, points: Shaped[Any, "n d"]
) -> GramOperator:
    return GramOperator(kernel, points, backend)


def _halve_to_pool(
    backend: BackendConfig,
    *,
    key: PRNGKeyArray,
    kernel: Kernel,
    points: Shaped[Array, "with_kept d"],
    target_weights: Float[Array, " n"],
    slots: Slots,
    level_count: int,
    block_size: int,
    landmark_count: int,
) -> Pool:
    operator = GramOperator(kernel, points, backend)
    halving_key = jax.random.fold_in(key, 0)
    halved = halve_slots(
        halving_key, operator, slots, block_size=block_size, level_count=level_count
    )

    landmark_positions = jnp.asarray(make_fixed_permutation(len(halved.indices))[:landmark_count])
    error = ProjectedError.make_zero(operator, halved.indices[landmark_positions])
    error_weights = subtract_slots(target_weights, halved)
    error = error.add_points(operator, make_indices(len(error_weights)), error_weights)

    kept_indices = np.arange(len(target_weights), len(points), dtype=np.int32)
    # From here on, the landmarks are addressed by their positions in the pool.
    landmarks = error.landmarks._replace(indices=landmark_positions[: len(error.landmark_values)])
    return Pool(
        operator=operator.select_points(jnp.append(halved.indices, kept_indices)),
        subset=WeightedSubset(halved.indices, halved.weights, halved.weights),
        error=error._replace(landmarks=landmarks),
    )
