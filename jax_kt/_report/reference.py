"""What a coreset is compared with: its sample, standard thinning, and independent draws."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from .._backend.arrays import pad_rows
from .._backend.config import BackendConfig
from .._backend.dispatch import run_compiled, run_nondifferentiable
from .._backend.threads import limit_blas_threads
from .._discrepancy import compute_sample_mmds
from .._input.pipeline import SampleSource, read_sample, use_data_device
from .._input.sample import PreparedSample
from .._kernels.base import AbstractTiledKernel, Kernel, convert_to_tiled_kernel
from .._resource_limits import check_sample_memory
from .._statistics.resampling import select_evenly_spaced
from .._summary.summary import summarise_measure
from .._validation import is_traced
from .columns import sample_independent_indices

# A summary's squared error adds to the coreset's, so the summary is many times longer, within
# limits on its own quadratic time.
_SUMMARY_LENGTH_LIMITS = (2**14, 2**16)
_MIN_SUMMARY_RATIO = 4
_PREFERRED_SUMMARY_RATIO = 32
# An unusual seed, because the summary must be independent of a coreset from the user's key.
_SUMMARY_SEED = 1_618_033_988
_VARIANCE_PAIR_COUNT = 4096


class MMDs(NamedTuple):
    values: Float[Array, " coresets"]
    """The device may still be computing them."""
    is_estimated: bool
    """Whether they were measured against a summary of the sample."""


def read_host_sample(source: SampleSource) -> PreparedSample:
    table = source.table
    with use_data_device(table):
        check_sample_memory(table.draws, table.dimension, "report", "Use part of the sample.")
    return move_sample_to_host(read_sample(source))


def move_sample_to_host(sample: PreparedSample) -> PreparedSample:
    if is_traced((sample.table.leaves, sample.weights, sample.kernel)):
        raise TypeError(
            "samples, weights or kernel is traced, but reports are computed on the host and "
            "cannot run under jit."
        )
    return replace(
        sample,
        table=sample.table.load_leaves().map_leaves(jax.device_get),
        weights=jax.device_get(sample.weights),
        user_kernel=sample.kernel,
    )


def select_standard_indices(sample: PreparedSample, size: int) -> Int[np.ndarray, " size"]:
    return select_evenly_spaced(sample.table.draws, sample.weights, size, sample.table.sample_shape)


def compute_mmds(sample: PreparedSample, coresets: list[PreparedSample]) -> MMDs:
    """Each coreset's MMD to `sample`, in time linear in the sample's length."""
    size = max(coreset.table.draws for coreset in coresets)
    summary_length = int(np.clip(_PREFERRED_SUMMARY_RATIO * size, *_SUMMARY_LENGTH_LIMITS))
    summary_length = max(summary_length, _MIN_SUMMARY_RATIO * size)
    is_estimated = sample.table.draws > 2 * summary_length
    if is_estimated:
        sample = _summarise_sample(sample, summary_length)
    padded_coresets = [_pad_coreset(coreset, size) for coreset in coresets]
    return MMDs(compute_sample_mmds(sample, padded_coresets), is_estimated)


def _summarise_sample(sample: PreparedSample, length: int) -> PreparedSample:
    key = jax.random.key(_SUMMARY_SEED)
    measure = sample.build_measure().pad_to_bucket()
    summary = run_nondifferentiable(summarise_measure, key, measure, length)
    summary = jax.device_get(summary)
    # The padding consists of copies of the last draw.
    indices = np.minimum(summary.indices, sample.table.draws - 1)
    weights = summary.corrected_weights
    return sample.select_draws(indices, weights / np.abs(weights).max())


def _pad_coreset(coreset: PreparedSample, size: int) -> PreparedSample:
    """Rows of zero weight let coresets of every size share one compiled program."""
    weights = coreset.get_weights()
    return replace(
        coreset,
        table=coreset.table.map_leaves(lambda leaf: pad_rows(leaf, size)),
        weights=np.pad(weights / weights.max(), (0, size - len(weights))),
    )


def estimate_kernel_variance(sample: PreparedSample) -> float:
    """The mean squared MMD of one independent draw. That of m draws is m times smaller."""
    indices = sample_independent_indices(sample, 2 * _VARIANCE_PAIR_COUNT)
    points = sample.centring.compute_points(sample.table.take_rows(indices))
    x, y = np.split(points, 2)
    kernel = sample.centring.translate_kernel(sample.kernel)
    tiled_kernel = convert_to_tiled_kernel(kernel)
    if tiled_kernel.supports_numpy:
        variance = _compute_kernel_variance_in_numpy(jax.device_get(tiled_kernel), x, y)
    else:
        variance = run_compiled(_compute_kernel_variance, kernel, x, y)
    return max(float(variance), 0)


# Outliers may overflow before they are clipped.
@np.errstate(over="ignore", under="ignore")
def _compute_kernel_variance_in_numpy(
    kernel: AbstractTiledKernel, x: Shaped[np.ndarray, "n d"], y: Shaped[np.ndarray, "n d"]
) -> float:
    with limit_blas_threads():
        first = kernel.compute_features(x)
        second = kernel.compute_features(y)
    diagonals = kernel.compute_pair_values(first, first) + kernel.compute_pair_values(
        second, second
    )
    return (diagonals / 2 - kernel.compute_pair_values(first, second)).mean()


def _compute_kernel_variance(
    backend: BackendConfig, kernel: Kernel, x: Array, y: Array
) -> Float[Array, ""]:
    return jax.vmap(lambda x, y: (kernel(x, x) + kernel(y, y)) / 2 - kernel(x, y))(x, y).mean()
