"""The test itself: bin the samples, choose a null distribution and rank the statistic.

On NumPy arrays only the random choices and the kernel evaluations are compiled.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray, Shaped

from .._backend.arrays import AnyArray, get_array_namespace, move_to_host
from .._backend.config import BackendConfig
from .._backend.control_flow import is_statically_false
from .._backend.dispatch import run_stage
from .._kernels.base import Kernel
from .._kernels.default.scales import compute_bandwidths
from .._kernels.radial import Gaussian
from .bins import BinLayout, compute_bin_gram, plan_bins, plan_compressed_length
from .dependence import Dependence, concatenate_chains, measure_dependence
from .randomness import sample_choices
from .relabelling import (
    SEGMENT_COUNT,
    compute_permuted_statistics,
    compute_swapped_statistics,
    widen_permuted_statistics,
)

# Each segment of a chain must span this many autocorrelation times.
_MIN_TIMES_PER_SEGMENT = 3
# In fewer draws than this, dependence that is too faint to detect can still raise the level.
_SHORT_DRAW_COUNT = 512
# In fewer draws than this, segments are too short to swap.
_MIN_SWAP_DRAW_COUNT = 100
# Calibrated on AR(1) chains of 40 to 200 draws. See `_compute_selection_inflation`.
_SELECTION_COEFFICIENT = 8
# Statistics within this fraction of their standard deviation are tied.
_TIE_TOLERANCE = 1e-4


class PermutationResult(NamedTuple):
    p_value: Float[Any, ""]
    statistic: Float[Any, ""]
    required_draw_counts: Float[Any, " 2"]
    """The p-value is valid only if x and y have at least these numbers of draws."""


def run_permutation_test(
    backend: BackendConfig,
    *,
    key: PRNGKeyArray,
    x: Shaped[AnyArray, "*x_draws d"],
    y: Shaped[AnyArray, "*y_draws d"],
    kernels: list[Kernel],
    permutations: int,
    independent: bool,
) -> PermutationResult:
    """With no `kernels`, the test uses a Gaussian that is scaled to both samples."""
    dimension = x.shape[-1]
    x = x.reshape(-1, dimension) if independent else concatenate_chains(x)
    y = y.reshape(-1, dimension) if independent else concatenate_chains(y)
    draw_counts = (len(x), len(y))
    layout = plan_bins(*draw_counts)
    choices = run_stage(
        sample_choices,
        backend,
        key=key,
        draw_counts=draw_counts,
        layout=layout,
        permutations=permutations,
        independent=independent,
    )
    choices = move_to_host(choices)
    xp = get_array_namespace(x, y, *choices)
    bins = xp.concatenate([x[choices.x_indices], y[choices.y_indices]])

    compressed_length = plan_compressed_length(layout, dimension, is_default_kernel=not kernels)
    if not kernels:
        pilot = bins.reshape(-1, dimension)[choices.pilot_indices]
        # Reducing over the bins first is much faster in NumPy.
        ranges = bins.max(axis=0).max(axis=0) - bins.min(axis=0).min(axis=0)
        kernels = [Gaussian(compute_bandwidths(pilot, ranges))]
    bin_grams = [
        run_stage(
            compute_bin_gram,
            backend,
            key=key,
            bins=bins,
            kernel=kernel,
            compressed_length=compressed_length,
        )
        for kernel in kernels
    ]

    # The device computes the Gram matrices while the host measures the dependence.
    dependence = None
    required_draw_counts = xp.zeros(2, np.float32)
    if not independent:
        dependence = Dependence(
            *map(xp.stack, zip(measure_dependence(x), measure_dependence(y), strict=True))
        )
        required_draw_counts = SEGMENT_COUNT * _MIN_TIMES_PER_SEGMENT * dependence.time

    statistics = []
    for bin_gram in move_to_host(bin_grams):
        kernel_statistics = compute_permuted_statistics(bin_gram, choices.labels, layout)
        if dependence is not None:
            kernel_statistics = _adjust_for_dependence(
                kernel_statistics,
                bin_gram,
                swaps=choices.swaps,
                layout=layout,
                dependence=dependence,
                draw_counts=draw_counts,
            )
        statistics.append(kernel_statistics)
    return _rank_statistics(xp.stack(statistics), required_draw_counts)


def _adjust_for_dependence(
    statistics: Float[AnyArray, " r"],
    bin_gram: Float[AnyArray, "bins bins"],
    *,
    swaps: Bool[AnyArray, "r segments"],
    layout: BinLayout,
    dependence: Dependence,
    draw_counts: tuple[int, int],
) -> Float[AnyArray, " r"]:
    """Replace the permuted statistics by those that suit the `dependence` of x and y."""
    xp = get_array_namespace(statistics)
    can_swap = min(draw_counts) >= _MIN_SWAP_DRAW_COUNT
    inflation = xp.ones((), statistics.dtype)
    if min(draw_counts) < _SHORT_DRAW_COUNT:
        inflation = _compute_selection_inflation(dependence, draw_counts).astype(statistics.dtype)
        statistics = widen_permuted_statistics(
            statistics, bin_gram, layout, inflation=inflation, is_dependence_undetected=can_swap
        )
    is_dependent = dependence.is_detected.any()
    if not can_swap or is_statically_false(is_dependent):
        return statistics
    # Swaps ignore the covariance of adjacent segments, which is this fraction of the variance.
    segment_lengths = xp.asarray(draw_counts, dependence.time.dtype) / SEGMENT_COUNT
    ignored_fraction = xp.minimum((dependence.time / (2 * segment_lengths)).max(), 0.5)
    swapped_statistics = compute_swapped_statistics(
        bin_gram, swaps, layout, inflation=inflation / (1 - ignored_fraction)
    )
    return xp.where(is_dependent, swapped_statistics, statistics)


def _compute_selection_inflation(
    dependence: Dependence, draw_counts: tuple[int, int]
) -> Float[Any, ""]:
    """A factor on the null variance for the selection bias among short chains that are accepted.

    A short chain is accepted only if its estimated correlation is low. Centring lowers that
    estimate most when the chain's mean is far from the truth, which also makes the statistic large.
    The factor is near 1 for independent draws, and for chains that are long enough to be accepted
    whatever their mean.
    """
    shortness = np.minimum(_MIN_SWAP_DRAW_COUNT / np.array(draw_counts, np.float32), 1)
    return 1 + _SELECTION_COEFFICIENT * ((shortness * dependence.lag_one_correlation) ** 2).max()


def _rank_statistics(
    statistics: Float[AnyArray, "kernels r"], required_draw_counts: Float[AnyArray, " 2"]
) -> PermutationResult:
    """Judge each relabelling by its best rank under any kernel. The true labels come first."""
    xp = get_array_namespace(statistics)
    ranks = xp.stack(
        [xp.searchsorted(xp.sort(row), row - _TIE_TOLERANCE * row.std()) for row in statistics]
    )
    best_ranks = ranks.max(axis=0)
    return PermutationResult(
        p_value=(best_ranks >= best_ranks[0]).mean(dtype=jax.dtypes.canonicalize_dtype(float)),
        statistic=statistics[ranks[:, 0].argmax(), 0],
        required_draw_counts=required_draw_counts,
    )
