"""`reweight`: optimal weights for the points of a coreset."""

from dataclasses import replace
from typing import Any

from jaxtyping import Array, Float, Int, PyTree

from ._backend.config import BackendConfig
from ._backend.dispatch import run_compiled
from ._coreset import Coreset, get_target_sample, open_coreset_sample
from ._input.focus import apply_focus
from ._input.pipeline import read_sample, use_data_device
from ._kernels.base import AbstractTiledKernel, KernelLike
from ._kernels.stein import Stein
from ._resource_limits import check_dense_size, check_sample_memory
from ._summary.measure import Measure
from ._validation import raise_at_run_time
from ._weighted.methods import compute_optimal_weights


def reweight(
    samples: PyTree,
    coreset: Coreset,
    *,
    kernel: KernelLike | None = None,
    weights: Any = None,
    scores: PyTree | None = None,
    nonnegative: bool = True,
) -> Coreset:
    """Give a coreset's points the weights that minimise their MMD to the sample.

    If `thin` was given `weights=` or `scores=`, the target is the sample with those applied. The
    new weights sum to 1, and their MMD under the result's kernel is never above that of equal
    weights. They are differentiable in the samples, the sample's weights and the kernel. For n
    draws, the time is proportional to n * size + size^3, and size is at most 16,384.

    Args:
        samples: The sample that was passed to `thin`. Its variables are matched by name.
        coreset: The result of `thin`.
        kernel: The kernel that defines the MMD; by default the coreset's. Without `focus=`, the
            default kernel's terms for moments and smooth functions are first made heavier.
        weights: The sample's weights; by default those that `thin` was given. A coreset from a
            weighted `Stream` does not store them, so pass them again.
        scores: The sample's scores. Only a coreset from a `Stream` with scores needs them again.
        nonnegative: Whether to rule out negative weights. Some weights may then be 0.

    Returns:
        A `Coreset` with the same indices and the new weights.
    """
    if isinstance(kernel, Stein) and getattr(coreset, "scores", None) is not None:
        kernel = kernel.base
    source = open_coreset_sample(samples, coreset, weights=weights, scores=scores, kernel=kernel)
    table = source.table
    with use_data_device(table):
        size = len(coreset.indices)
        check_dense_size(size, f"reweight of a coreset of {size:,} points")
        check_sample_memory(table.draws, table.dimension, "reweight", "Thin in two stages.")
    sample = read_sample(source)
    target = get_target_sample(sample, coreset)
    debiased_weights = None if target is sample else target.weights
    focus = None if kernel else coreset.focus
    if kernel is None and focus is None and isinstance(target.kernel, AbstractTiledKernel):
        target = replace(target, user_kernel=target.kernel.build_quadrature_kernel(size))
    measure = replace(apply_focus(target, focus).build_measure(), sample_shape=())
    optimal_weights = run_compiled(
        _compute_weights, measure=measure, indices=coreset.indices, nonnegative=nonnegative
    )
    optimal_weights = raise_at_run_time(optimal_weights, target.deferred_checks)
    # With throw=False, NaN weights mark a coreset of invalid input. The product propagates them.
    optimal_weights += 0 * coreset.weights
    return replace(
        coreset,
        weights=optimal_weights,
        kernel=target.kernel,
        input_weights=sample.weights,
        debiased_weights=debiased_weights,
    )


def _compute_weights(
    backend: BackendConfig, *, measure: Measure, indices: Int[Array, " size"], nonnegative: bool
) -> Float[Array, " size"]:
    return compute_optimal_weights(
        replace(measure, backend=backend), indices, nonnegative=nonnegative
    )
