"""The building blocks of kernel thinning, as checked functions on samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ._backend.arrays import get_value_dtype, move_to_host
from ._backend.config import BackendConfig
from ._backend.dispatch import run_nondifferentiable
from ._halving.swap import run_kt_swap
from ._halving.walk import run_walk
from ._input.pipeline import open_sample, read_sample, use_data_device
from ._input.sample import PreparedSample
from ._kernels.base import Kernel, KernelLike, convert_to_kernel, convert_to_parameter
from ._kernels.default.scales import compute_median_distance
from ._linalg.gram_operator import GramOperator
from ._methods.kernel_thinning import Lanes, run_kt_split
from ._resource_limits import check_quadratic
from ._statistics.resampling import select_evenly_spaced
from ._summary.measure import Measure
from ._validation import (
    check_delta,
    check_integer,
    check_key,
    check_number,
    check_size,
    format_value,
    is_traced,
    raise_at_run_time,
    require_each,
    require_indices,
    require_positive,
)

# The median distance is estimated from pairs among this many draws.
_MEDIAN_PILOT_SIZE = 1024


def median_heuristic(
    samples: PyTree,
    *,
    weights: Any = None,
    variables: Sequence[str] | None = None,
    sample_ndim: int | None = None,
) -> Float[Array, ""]:
    """Estimate the median Euclidean distance between draws, a common choice of bandwidth.

    The estimate uses up to 8,192 pairs of draws, and is the same in every call.

    Args:
        samples: An array, or any container that `thin` accepts.
        weights: One non-negative weight for each draw, or the name of their column, as for `thin`.
        variables: The names of the variables to use, as for `thin`.
        sample_ndim: The number of leading axes that index draws, as for `thin`.

    Returns:
        The median over the pairs of unequal draws, or 1 if all draws are equal.
    """
    source = open_sample(samples, weights=weights, variables=variables, sample_ndim=sample_ndim)
    sample = read_sample(source)
    points = move_to_host(sample.centring.compute_points(sample.pilot))[:_MEDIAN_PILOT_SIZE]
    return raise_at_run_time(jnp.asarray(compute_median_distance(points)), sample.deferred_checks)


def kernel_halve(
    key: PRNGKeyArray,
    samples: PyTree,
    kernel: KernelLike,
    *,
    delta: float = 0.5,
    weights: Any = None,
    variables: Sequence[str] | None = None,
    sample_ndim: int | None = None,
) -> Int[Array, " half"]:
    """Select half of the draws by one round of kernel halving. The time is quadratic.

    Args:
        key: A JAX PRNG key.
        samples: An array, or any container that `thin` accepts, with n >= 2 draws.
        kernel: A `Kernel`, or a function of two points.
        delta: The probability that the error bound of kernel halving fails.
        weights: One non-negative weight for each draw, or the name of their column, as for `thin`.
        variables: The names of the variables to use, as for `thin`.
        sample_ndim: The number of leading axes that index draws, as for `thin`.

    Returns:
        The ascending indices of n // 2 draws. For even n and equal weights, there is one from each
        consecutive pair.
    """
    check_key(key)
    delta = check_delta(delta)
    sample = _read_block_sample(
        samples, kernel, weights=weights, variables=variables, sample_ndim=sample_ndim
    )
    draw_count = sample.table.draws
    if draw_count < 2:
        raise ValueError(f"kernel_halve needs at least two samples, but samples has {draw_count}.")
    return _run_on_measure(_split_measure, sample, key=key, size=draw_count // 2, delta=delta)[0]


def kt_split(
    key: PRNGKeyArray,
    samples: PyTree,
    kernel: KernelLike,
    size: int,
    *,
    delta: float = 0.5,
    weights: Any = None,
    variables: Sequence[str] | None = None,
    sample_ndim: int | None = None,
) -> Int[Array, "candidates size"]:
    """Split the draws into candidate coresets by KT-split. The time is quadratic.

    Args:
        key: A JAX PRNG key.
        samples: An array, or any container that `thin` accepts, with n draws.
        kernel: The split kernel: a `Kernel`, or a function of two points.
        size: The number of points in each candidate.
        delta: The probability that `integration_error_bound` fails.
        weights: One non-negative weight for each draw, or the name of their column, as for `thin`.
        variables: The names of the variables to use, as for `thin`.
        sample_ndim: The number of leading axes that index draws, as for `thin`.

    Returns:
        One candidate in each row, as ascending indices, which are distinct for equal weights. If
        n = `size` * 2^m, the 2^m candidates partition the input. Otherwise m is rounded up, and the
        candidates overlap.
    """
    check_key(key)
    delta = check_delta(delta)
    sample = _read_block_sample(
        samples, kernel, weights=weights, variables=variables, sample_ndim=sample_ndim
    )
    size = check_size(size, sample.table.draws)
    return _run_on_measure(_split_measure, sample, key=key, size=size, delta=delta)


def kt_swap(
    samples: PyTree,
    kernel: KernelLike,
    candidates: ArrayLike,
    *,
    unique: bool = True,
    weights: Any = None,
    variables: Sequence[str] | None = None,
    sample_ndim: int | None = None,
) -> Int[Array, " size"]:
    """Refine the best candidate coreset by KT-swap. The time is quadratic.

    Standard thinning is added to the candidates. In the one with the lowest MMD, each point in
    turn is then replaced by the draw that lowers the MMD most.

    Args:
        samples: An array, or any container that `thin` accepts.
        kernel: A `Kernel`, or a function of two points.
        candidates: The indices of one coreset, or of one coreset in each row.
        unique: Whether each candidate has distinct indices, and the result must too.
        weights: One non-negative weight for each draw, or the name of their column, as for `thin`.
        variables: The names of the variables to use, as for `thin`.
        sample_ndim: The number of leading axes that index draws, as for `thin`.

    Returns:
        The ascending indices of the refined coreset.
    """
    sample = _read_block_sample(
        samples, kernel, weights=weights, variables=variables, sample_ndim=sample_ndim
    )
    xp = jnp if is_traced(candidates) else np
    draw_count = sample.table.draws
    indices = xp.atleast_2d(xp.asarray(candidates))
    if indices.ndim != 2 or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(
            "candidates must be integer indices, with one coreset in each row, got "
            f"{format_value(indices)}."
        )
    check_size(indices.shape[1], draw_count)
    deferred_checks = require_indices(indices, "candidates", draw_count)
    if unique and sample.weights is None:
        ascending = xp.sort(indices, axis=1)
        deferred_checks += require_each(
            xp.diff(ascending, axis=1) > 0,
            ascending[:, 1:],
            "unique=True, but one of candidates repeats an index",
            advice="Repeats need unique=False.",
        )
    refined = _run_on_measure(
        _swap_candidates, sample, candidates=indices.astype(np.int32), unique=unique
    )
    return raise_at_run_time(refined, deferred_checks)


def self_balancing_walk(
    key: PRNGKeyArray,
    vectors: PyTree,
    thresholds: ArrayLike,
    *,
    kernel: KernelLike | None = None,
    variables: Sequence[str] | None = None,
    sample_ndim: int | None = None,
) -> Float[Array, " n"]:
    """Choose multipliers eta that keep every partial sum psi of eta[i] f[i] small.

    With alpha = <psi, f[i]> and a = `thresholds[i]`, eta[i] is +1 with probability
    (1 - alpha / a) / 2 and otherwise -1. If |alpha| exceeds a, eta[i] is -alpha / a.

    Args:
        key: A JAX PRNG key.
        vectors: One row for each f[i]; with a `kernel`, the points of f[i] = k(x[i], .).
        thresholds: One positive number, or one for each vector.
        kernel: A `Kernel` or a function of two points, which makes the time quadratic.
        variables: The names of the variables to use, as for `thin`.
        sample_ndim: The number of leading axes that index the vectors, as for `thin`.

    Returns:
        The multiplier eta[i] of each vector.
    """
    check_key(key)
    source = open_sample(
        vectors, "vectors", variables=variables, sample_ndim=sample_ndim, kernel=kernel
    )
    if kernel is not None:
        with use_data_device(source.table):
            check_quadratic(source.table.draws, "self_balancing_walk with a kernel")
    sample = read_sample(source)
    thresholds = convert_to_parameter(thresholds)
    vector_count = sample.table.draws
    kernel = sample.user_kernel
    if thresholds.shape not in ((), (vector_count,)):
        raise ValueError(
            f"thresholds must be one number or one for each of {vector_count} vectors, got shape "
            f"{thresholds.shape}."
        )
    if sample.weights is not None:
        raise ValueError(
            f"vectors holds weights in {sample.table.names.weights!r}, which self_balancing_walk "
            "cannot use. Pass the vectors without them."
        )
    deferred_checks = require_positive(thresholds, "thresholds") + sample.deferred_checks
    points = replace(sample, centred=kernel is not None and kernel.shift_invariant).compute_points()
    multipliers = run_nondifferentiable(
        _run_walk_on_points, key=key, points=points, thresholds=thresholds, kernel=kernel
    )
    return raise_at_run_time(multipliers, deferred_checks)


def integration_error_bound(
    n: int, size: int, norm: float = 1.0, kernel_max: float = 1.0, delta: float = 0.5
) -> float:
    """Compute the published bound on a KT-split candidate's error in the mean of a function g.

    The bound is that of Dwivedi and Mackey (arXiv 2110.01593), for n = `size` * 2^m.

    Args:
        n: The number of input points.
        size: The number of points in the candidate.
        norm: The norm of g in the split kernel's reproducing kernel Hilbert space.
        kernel_max: The largest k(x, x) of the split kernel over the input.
        delta: The failure probability, also given to `kt_split`.

    Returns:
        A number that the difference between the candidate's and the input's means of g exceeds in
        absolute value with probability at most `delta`.
    """
    size = check_size(size, check_integer(n, "n", 1))
    delta = check_delta(delta)
    norm = check_number(norm, "norm", 0, math.inf)
    kernel_max = check_number(kernel_max, "kernel_max", 0, math.inf)
    if size == n:
        return 0.0
    level_count = math.ceil(math.log2(n / size))
    logarithms = math.log(4 / delta) * math.log(6 * size * level_count / delta)
    return norm / size * math.sqrt(8 / 3 * kernel_max * logarithms)


def _read_block_sample(
    samples: PyTree,
    kernel: KernelLike,
    *,
    weights: Any,
    variables: Sequence[str] | None,
    sample_ndim: int | None,
) -> PreparedSample:
    source = open_sample(
        samples,
        weights=weights,
        variables=variables,
        sample_ndim=sample_ndim,
        kernel=convert_to_kernel(kernel),
    )
    with use_data_device(source.table):
        check_quadratic(source.table.draws, "Kernel thinning")
    return read_sample(source)


def _run_on_measure(
    function: Callable[..., Array], sample: PreparedSample, **keywords: Any
) -> Array:
    result = run_nondifferentiable(function, measure=sample.build_measure(), **keywords)
    return raise_at_run_time(result, sample.deferred_checks)


def _split_measure(
    backend: BackendConfig, *, measure: Measure, key: Array, size: int, delta: float
) -> Int[Array, "candidates size"]:
    operator = GramOperator(measure.kernel, measure.points, backend)
    return run_kt_split(key, operator, measure.weights, size, delta, Lanes()).candidates[:, 0]


def _swap_candidates(
    backend: BackendConfig, *, measure: Measure, candidates: Int[Array, "c size"], unique: bool
) -> Int[Array, " size"]:
    operator = GramOperator(measure.kernel, measure.points, backend)
    size = candidates.shape[1]
    standard = select_evenly_spaced(len(measure), measure.weights, size, measure.sample_shape)
    with_standard = jnp.vstack([standard, candidates])[:, None]
    return jnp.sort(run_kt_swap(operator, measure.masses(), with_standard, unique=unique)[0])


def _run_walk_on_points(
    backend: BackendConfig, *, key: Array, points: Array, thresholds: Array, kernel: Kernel | None
) -> Float[Array, " n"]:
    uniforms = jax.random.uniform(key, (len(points),), get_value_dtype(points))
    space = (
        points.astype(uniforms.dtype) if kernel is None else GramOperator(kernel, points, backend)
    )
    return run_walk(space, jnp.broadcast_to(thresholds, uniforms.shape), uniforms, backend)
