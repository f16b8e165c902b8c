"""The likelihood of a Gaussian process, for NumPy and JAX arrays."""

from jaxtyping import Float

from .._backend.arrays import AnyArray, get_array_namespace
from .._backend.factorisation import solve_lower_triangular

# The prior sd of each log bandwidth. It keeps the bandwidths of unused coordinates finite.
LOG_BANDWIDTH_PRIOR_SD = 2.0


def compute_negative_log_likelihood(
    factor: Float[AnyArray, "n n"], values: Float[AnyArray, "n outputs"]
) -> Float[AnyArray, " outputs"]:
    """The restricted likelihood of each output, up to a constant.

    Each output's mean is integrated out, and its amplitude is set to the most likely value.
    The result for a constant output is 0.

    Args:
        factor: The lower Cholesky factor of the Gram matrix, noise included.
        values: The observations.
    """
    xp = get_array_namespace(factor, values)
    row_count = len(factor)
    whitened = solve_lower_triangular(factor, xp.c_[xp.ones(row_count, factor.dtype), values])
    whitened_ones = whitened[:, :1]
    mean_precision = xp.sum(whitened_ones**2)
    means = xp.sum(whitened_ones * whitened[:, 1:], axis=0, keepdims=True) / mean_precision
    residuals = whitened[:, 1:] - whitened_ones * means

    is_varying = (values != values[:1]).any(axis=0)
    squared_norms = xp.where(is_varying, xp.sum(residuals**2, axis=0), 1)
    half_log_determinant = xp.log(xp.diagonal(factor)).sum() + xp.log(mean_precision) / 2
    return (row_count - 1) / 2 * xp.log(squared_norms) + is_varying * half_log_determinant
