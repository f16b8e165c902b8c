"""`two_sample_test`: validate the arguments, run the test, and check that it is valid."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from .._backend.arrays import AnyArray, move_to_host
from .._backend.dispatch import get_device, run_in_stages, run_nondifferentiable
from .._backend.threads import limit_blas_threads
from .._input.pairs import open_sample_pair
from .._input.pipeline import read_sample, use_data_device
from .._input.sample import PreparedSample, build_shared_centring
from .._input.table import Table
from .._kernels.base import Kernel, KernelLike, convert_to_kernel
from .._resource_limits import check_sample_memory
from .._statistics.duplicates import find_original_indices
from .._statistics.monte_carlo_error import analyse_draws
from .._validation import (
    DeferredChecks,
    check_integer,
    check_key,
    check_number,
    is_traced,
    raise_at_run_time,
    require,
)
from .permutation import PermutationResult, run_permutation_test

# Up to this many values, NumPy runs the statistical steps in less time than XLA would.
_MAX_HOST_VALUE_COUNT = 2**20


class TwoSampleResult(eqx.Module):
    """The outcome of `two_sample_test`.

    Attributes:
        p_value: The probability of a statistic at least this large, if both samples come from
            the same distribution.
        reject: Whether `p_value` is at most `level`, which is evidence that they do not.
        statistic: An estimate of the squared MMD, which can be negative. With several
            kernels, it is the estimate under the kernel with the strongest evidence.
    """

    p_value: Float[Array, "*batch"]
    reject: Bool[Array, "*batch"]
    statistic: Float[Array, "*batch"]


def two_sample_test(
    key: PRNGKeyArray,
    x: PyTree,
    y: PyTree,
    *,
    kernel: KernelLike | Sequence[KernelLike] | None = None,
    level: float = 0.05,
    permutations: int = 999,
    independent: bool = False,
    variables: Sequence[str] | None = None,
    sample_ndim: int | None = None,
) -> TwoSampleResult:
    """Test whether two samples come from the same distribution.

    Each sample may be independent draws, or Markov chains in the order in which they were drawn.
    The test splits each sample into bins of successive draws, compresses each bin, and compares
    the squared MMD with its values when the bins are permuted. If the draws are autocorrelated,
    it swaps long segments of bins instead. The time is linear in the number of draws.

    Args:
        key: A JAX PRNG key.
        x: An array, or any container that `thin` accepts. It must not have unequal weights.
        y: Another sample with the same variables, of any length.
        kernel: A kernel, or a list of kernels whose evidence is combined. The default is a
            Gaussian kernel that is scaled to both samples together.
        level: The maximum probability of rejecting when the distributions are equal.
        permutations: The number of random relabellings. The smallest possible p-value is
            1 / (1 + `permutations`).
        independent: Whether the draws are known to be independent, so that their order is
            ignored. Pass `True` for independent rows that are sorted or grouped.
        variables: The names of the variables to compare, as for `thin`.
        sample_ndim: The number of leading axes that index draws, as for `thin`.

    Returns:
        The p-value, the decision and the statistic.

    Raises:
        ValueError: If a sample is shorter than 48 times its autocorrelation time. Under
            `jax.jit` the error is raised at run time.
    """
    check_key(key)
    level = check_number(level, "level", 0, 1)
    permutations = check_integer(permutations, "permutations", 1)
    if level * (1 + permutations) < 1:
        raise ValueError(
            f"level={level} needs {math.ceil(1 / level) - 1} permutations, "
            f"got permutations={permutations}."
        )
    kernels = _convert_to_kernel_list(kernel)
    x_source, y_source = open_sample_pair(
        x, y, variables=variables, sample_ndim=sample_ndim, other_kernels=kernels
    )
    with use_data_device(x_source.table, y_source.table):
        draw_count = x_source.table.draws + y_source.table.draws
        dimension = x_source.table.dimension
        check_sample_memory(draw_count, dimension, "two_sample_test", "Test a subset.")
    x_sample = read_sample(x_source)
    y_sample = read_sample(y_source)
    deferred_checks = _check_sample(x_sample) + _check_sample(y_sample)

    centring = build_shared_centring(x_sample, y_sample)
    tables = [x_sample.table, y_sample.table]
    if not independent:
        tables = [_group_copied_rows(table) for table in tables]
    x_points, y_points = (
        centring.compute_points(table).reshape(*(table.sample_shape or [table.draws]), -1)
        for table in tables
    )
    result = _dispatch_test(
        key=key,
        x=x_points,
        y=y_points,
        kernels=centring.translate_kernel(kernels),
        permutations=permutations,
        independent=bool(independent),
    )
    for table, required_count in zip(tables, result.required_draw_counts, strict=True):
        deferred_checks += _check_chain_length(table, required_count)
    p_value = raise_at_run_time(result.p_value, deferred_checks)
    outcome = TwoSampleResult(p_value, reject=p_value <= level, statistic=result.statistic)
    return outcome if is_traced(outcome) else jax.device_put(outcome, get_device(tables[0].leaves))


def _dispatch_test(*, x: AnyArray, y: AnyArray, **options: Any) -> PermutationResult:
    """Run `run_permutation_test`. The result is on the host unless it is traced."""
    if is_traced((x, y, options)) or x.size + y.size > _MAX_HOST_VALUE_COUNT:
        return move_to_host(run_nondifferentiable(run_permutation_test, x=x, y=y, **options))
    # Logarithms of negative correlations are computed and then discarded, as under JAX.
    with np.errstate(all="ignore"), limit_blas_threads():
        return run_in_stages(run_permutation_test, x=np.asarray(x), y=np.asarray(y), **options)


def _convert_to_kernel_list(kernel: KernelLike | Sequence[KernelLike] | None) -> list[Kernel]:
    if kernel is None:
        return []
    if not isinstance(kernel, Sequence):
        return [convert_to_kernel(kernel)]
    if not kernel:
        raise ValueError(f"kernel is an empty list: {kernel!r}. Pass None for the default.")
    return [convert_to_kernel(entry) for entry in kernel]


def _check_sample(sample: PreparedSample) -> DeferredChecks:
    label = sample.table.label
    check_integer(sample.table.draws, f"{label} is too short: the draw count of each sample", 2)
    if sample.weights is None:
        return sample.deferred_checks
    message = f"{label} holds unequal weights, which two_sample_test cannot use. Resample {label}."
    return sample.deferred_checks + require(sample.weights == 1, message)


def _group_copied_rows(table: Table) -> Table:
    """Put the copies of a resampled draw next to each other, where they count as dependence."""
    if table.sample_shape:
        return table
    if not is_traced(table.leaves):
        order = _find_grouped_order(table.leaves)
        return table if order is None else table.take_rows(order)

    def find_order_at_run_time(leaves: list[Any]) -> Int[np.ndarray, " n"]:
        order = _find_grouped_order(leaves)
        return (np.arange(table.draws) if order is None else order).astype(np.int32)

    # The search has shapes that depend on the values, so it cannot be traced.
    table = table.load_leaves()
    order = jax.pure_callback(
        find_order_at_run_time,
        jax.ShapeDtypeStruct((table.draws,), np.int32),
        jax.lax.stop_gradient(table.leaves),
        vmap_method="sequential",
    )
    return table.take_rows(order)


def _find_grouped_order(leaves: list[Any]) -> Int[np.ndarray, " n"] | None:
    """The row order that groups the copies of each draw, or None if the rows need no grouping."""
    matrices = [np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
    draw_count = len(matrices[0])
    original_indices = find_original_indices(matrices, np.ones(draw_count, bool))
    if original_indices is None:
        return None
    # The copies in interleaved chains are rejected moves, which the row order already shows.
    if analyse_draws(matrices, np.full(draw_count, 1 / draw_count)).interleaved_chain_count > 1:
        return None
    return np.argsort(original_indices, kind="stable")


def _check_chain_length(table: Table, required_count: Float[Any, ""]) -> DeferredChecks:
    advice = "many more"
    if not is_traced(required_count):
        # The estimate is noisy and a short chain understates it, so the advice has a margin.
        rounded_count = float(f"{1.5 * float(required_count):.2g}")
        advice = f"about {rounded_count:,.0f}"
    message = (
        f"The {table.draws:,} draws of {table.label} are too autocorrelated to test: "
        f"{advice} draws are needed, or more if the chain has not yet mixed. If the rows are "
        "independent but sorted or grouped, pass independent=True."
    )
    return require(required_count <= table.draws, message)
