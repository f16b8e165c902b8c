"""The time and error of each published method, compared with another implementation of it."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

import jax_kt as kt

from .common.datasets import draw_gaussian
from .common.discrepancies import (
    ReferenceMMD,
    compute_ksd_to_standard_normal,
    compute_mmd_to_standard_normal,
)
from .common.distributions import draw_biased_chain
from .common.selectors import select_with_coreax_herding, select_with_goodpoints
from .common.tables import write_table
from .common.timing import Timing, time_call

DIMENSION = 10
BANDWIDTH = (2 * DIMENSION) ** 0.5
STEIN_DRAW_COUNT = 4**8
# The MMD to the input takes quadratic time, so larger inputs use the MMD to N(0, I).
MAX_REFERENCE_DRAW_COUNT = 4**7


class Selection(NamedTuple):
    indices: ArrayLike
    weights: ArrayLike | None = None


class Comparison(NamedTuple):
    method: kt.Method
    draw_count: int
    package: str
    run_peer: Callable[[np.ndarray, int], Selection]


def run_goodpoints_compress(points: np.ndarray, size: int) -> Selection:
    """Use one bin, as the paper does. goodpoints' default of four does more work."""
    return Selection(select_with_goodpoints(points, size, seed=0, bandwidth=BANDWIDTH, num_bins=1))


def run_goodpoints_kernel_thinning(points: np.ndarray, size: int) -> Selection:
    from goodpoints.kt import thin

    def evaluate_kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * np.square(x - y).sum(axis=-1) / BANDWIDTH**2)

    halving_count = int(math.log2(len(points) // size))
    return Selection(
        thin(points, halving_count, evaluate_kernel, evaluate_kernel, seed=0, store_K=True)
    )


def run_coreax_herding(points: np.ndarray, size: int) -> Selection:
    return Selection(select_with_coreax_herding(points / BANDWIDTH, size, seed=0))


@eqx.filter_jit
def run_coreax_rpcholesky(points: jax.Array, size: int) -> Selection:
    """coreax's RPCholesky returns no weights, so coreax's own optimiser adds them."""
    from coreax import Data, kernels, solvers, weights

    kernel = kernels.SquaredExponentialKernel(1.0)
    data = Data(points / BANDWIDTH)
    coreset, _ = solvers.RPCholesky(size, jax.random.key(0), kernel).reduce(data)
    optimiser = weights.MMDWeightsOptimiser(kernel)
    optimal_weights = optimiser.solve(data, coreset.points, block_size=512)
    return Selection(coreset.unweighted_indices, optimal_weights)


@eqx.filter_jit
def run_coreax_recombination(points: jax.Array, size: int) -> Selection:
    """The test functions are the kernel at the first `size - 1` points."""
    from coreax import Data, solvers

    def evaluate_test_functions(point: jax.Array) -> jax.Array:
        return jnp.exp(-0.5 * jnp.square((points[: size - 1] - point) / BANDWIDTH).sum(axis=1))

    coreset, _ = solvers.TreeRecombination(evaluate_test_functions, "implicit").reduce(Data(points))
    return Selection(coreset.unweighted_indices, coreset.points.weights)


COMPARISONS = [
    Comparison(kt.CompressPP(), 4**8, "goodpoints", run_goodpoints_compress),
    Comparison(kt.KernelThinning(), 4**6, "goodpoints", run_goodpoints_kernel_thinning),
    Comparison(kt.Herding(), 4**7, "coreax", run_coreax_herding),
    Comparison(kt.RPCholesky(), 4**7, "coreax", run_coreax_rpcholesky),
    Comparison(kt.Recombination(), 4**7, "coreax", run_coreax_recombination),
]


def measure_times() -> None:
    rows = [compare_method(comparison) for comparison in COMPARISONS]
    rows.append(compare_stein_thinning())
    header = ["method", "n", "peer", "first call, s", "warm, s", "times faster"]
    write_table("methods", [*header, "error", "peer's error"], rows)


def compare_method(comparison: Comparison) -> list[str | float]:
    points = draw_gaussian(comparison.draw_count, DIMENSION).points
    size = math.isqrt(comparison.draw_count)
    options = {"kernel": kt.Gaussian(BANDWIDTH), "method": comparison.method}
    timing = time_call(partial(kt.thin, jax.random.key(0), points, size, **options))
    # goodpoints compiles nothing, so its first call is already warm.
    peer_warm_count = 3 if comparison.package == "coreax" else 0
    peer_timing = time_call(partial(comparison.run_peer, points, size), peer_warm_count)

    selections = [Selection(timing.result.indices, timing.result.weights), peer_timing.result]
    if comparison.draw_count <= MAX_REFERENCE_DRAW_COUNT:
        reference = ReferenceMMD(points, BANDWIDTH)
        errors = [reference.compute_mmd(indices, weights) for indices, weights in selections]
    else:
        errors = [
            compute_mmd_to_standard_normal(points[np.asarray(indices)], BANDWIDTH, weights)
            for indices, weights in selections
        ]
    labels = [f"`{type(comparison.method).__name__}`", comparison.draw_count, comparison.package]
    return [*labels, *list_time_cells(timing, peer_timing), *errors]


def compare_stein_thinning() -> list[str | float]:
    from stein_thinning.thinning import thin

    draws = draw_biased_chain("Gaussian", "tempered", STEIN_DRAW_COUNT, DIMENSION, seed=0)
    scores = -draws
    size = math.isqrt(STEIN_DRAW_COUNT)
    options = {"kernel": kt.IMQ(BANDWIDTH), "method": kt.SteinThinning(unique=False)}
    timing = time_call(partial(kt.thin, jax.random.key(0), draws, size, scores=scores, **options))
    peer_options = {"standardize": False, "preconditioner": str(BANDWIDTH**2)}
    peer_timing = time_call(partial(thin, draws, scores, size, **peer_options), warm_count=0)
    return [
        "`SteinThinning`",
        STEIN_DRAW_COUNT,
        "stein-thinning",
        *list_time_cells(timing, peer_timing),
        compute_ksd_to_standard_normal(timing.result.take(draws), BANDWIDTH),
        compute_ksd_to_standard_normal(draws[peer_timing.result], BANDWIDTH),
    ]


def list_time_cells(timing: Timing, peer_timing: Timing) -> list[float]:
    speedup = peer_timing.warm_seconds / timing.warm_seconds
    return [timing.first_seconds, timing.warm_seconds, speedup]
