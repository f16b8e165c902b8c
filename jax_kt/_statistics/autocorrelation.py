"""Autocovariances, and the estimates that `report`, `estimate` and `two_sample_test` derive."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.fft
from jaxtyping import Float

from .._backend.arrays import ceil_div, get_array_namespace

# Longer series are first summed into this many batches.
_MAX_BATCH_COUNT = 4096
# Roughly a bound on the probability that independent draws have a significant lag.
_FALSE_POSITIVE_RATE = 2e-3


def compute_lagged_products(
    series: Float[Any, "n k"], lag_count: int | None = None
) -> Float[Any, "lags k"]:
    """Row `lag` is the sum over t of series[t] * series[t + lag], for NumPy or JAX arrays."""
    lag_count = len(series) if lag_count is None else lag_count
    fft: Any = scipy.fft if get_array_namespace(series) is np else jnp.fft
    # The padding keeps the circular convolution from wrapping around at these lags.
    padded_length = scipy.fft.next_fast_len(len(series) + lag_count, real=True)
    spectrum = fft.rfft(series.T, padded_length)
    return fft.irfft(spectrum * spectrum.conj(), padded_length)[:, :lag_count].T


def estimate_variance_of_sum(
    series: Float[np.ndarray, "n k"], batch_multiple: int = 1
) -> Float[np.ndarray, " k"]:
    """The variance of each centred column's sum, by Geyer's initial monotone sequence.

    Each `batch_multiple` successive rows count as one time step.
    """
    batch_size = batch_multiple * ceil_div(len(series), _MAX_BATCH_COUNT * batch_multiple)
    sums = np.add.reduceat(series, np.arange(0, len(series), batch_size))
    even_length = len(sums) + len(sums) % 2
    products = compute_lagged_products(sums, lag_count=even_length)
    pair_sums = np.minimum.accumulate(products[0::2] + products[1::2]).clip(min=0)
    variances = np.maximum(2 * pair_sums.sum(axis=0) - products[0], products[0] / 2)
    # Centring lowers each product by about variance / batch count. Lag 0 is left to the caller,
    # which knows the weights.
    lag_count = np.maximum(2 * np.count_nonzero(pair_sums, axis=0) - 1, 0)
    return variances * (1 + np.minimum(2 * lag_count / len(sums), 1))


def estimate_significant_time(series: Float[Any, "n k"], batch_size: int) -> Float[Any, ""]:
    """The longest AR(1) autocorrelation time that any significant lag implies, or 0 if none is.

    The rows of `series` are centred sums of `batch_size` draws, with a variance of about 1. The
    result is in draws. Every lag is tested, because k interleaved chains are correlated only at
    multiples of k.
    """
    xp = get_array_namespace(series)
    length, column_count = series.shape
    covariances = compute_lagged_products(series, lag_count=length // 2 + 1) / length
    variances = covariances[:1]
    correlations = covariances[1:] / xp.maximum(variances, 1e-12)
    lags = xp.arange(1, len(covariances), dtype=series.dtype)[:, None]
    # Bartlett's variance, raised for columns with many ties, where coincidences are common.
    noise_variances = 1 + 2 * (xp.cumsum(correlations**2, axis=0) - correlations**2)
    noise_variances /= length * xp.minimum(variances, 1)
    thresholds = xp.sqrt(
        2 * noise_variances * xp.log(column_count * lags**2 / _FALSE_POSITIVE_RATE)
    )
    # Summing over a batch shortens each lag by up to a third of a batch.
    effective_lags = lags - (1 - batch_size**-2) / 3
    times = -2 * effective_lags / xp.log(xp.minimum(correlations, 1 - 1 / length))
    return batch_size * xp.where(correlations > thresholds, times, 0).max(initial=0)
