"""`thin`: validate the arguments, select indices and build the `Coreset`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from ._backend.progress import show_progress
from ._coreset import Coreset, make_equal_weights
from ._debias.debias import check_score_sign, debias_sample, debias_sample_unchecked
from ._debias.distinct import require_distinct_draws
from ._debias.scores import build_score_matrix, build_stein_measure
from ._execution.chunked import should_read_in_chunks
from ._execution.selection import (
    get_debiased_limit,
    move_indices_to_sample,
    select_coreset,
    select_from_summary,
)
from ._input.constraints import apply_constraints
from ._input.fingerprint import compute_fingerprint
from ._input.focus import apply_focus, read_focus
from ._input.pipeline import SampleSource, open_sample, read_sample, use_data_device
from ._input.sample import PreparedSample
from ._kernels.base import Kernel, KernelLike, convert_to_kernel, find_instances
from ._kernels.stein import Stein
from ._methods.auto.method import Auto
from ._methods.base import Method, Selection, check_method
from ._resource_limits import check_sample_memory
from ._summary.pool import Summary
from ._validation import DeferredChecks, check_key, check_size, raise_at_run_time

# With this default, a call that omits `key` gets an error about `key`, not about `size`.
_REQUIRED: Any = None


def thin(
    key: PRNGKeyArray,
    samples: PyTree,
    size: int = _REQUIRED,
    *,
    kernel: KernelLike | None = None,
    method: Method | None = None,
    weights: Any = None,
    scores: PyTree | None = None,
    variables: Sequence[str] | None = None,
    focus: Any = None,
    keep: ArrayLike | Sequence[int] | None = None,
    exclude: ArrayLike | Sequence[int] | None = None,
    sample_ndim: int | None = None,
    progress: bool = False,
    throw: bool = True,
) -> Coreset:
    """Choose `size` draws that represent `samples`.

    Args:
        key: A JAX PRNG key. The same key gives the same coreset.
        samples: The draws: an array, a pytree of arrays, a structured array, an open `.npz` file,
            a pandas or Polars frame, or an xarray or ArviZ object.
        size: How many draws to keep, from 1 to all of them. Static under `jit`.
        kernel: A `Kernel`, or a function of two points. The default is scaled to the
            sample, so that units do not matter.
        method: How to choose; by default `Auto()`.
        weights: One non-negative number for each draw, in any scale, or the name of the column
            that holds them. A draw of weight zero is never chosen. A draw with more than
            1 / `size` of the total weight may be chosen more than once.
        scores: The gradient of the log density at each draw, structured like `samples`.
            The coreset then represents that density rather than the sample. Use unconstrained
            coordinates.
        variables: The names of the columns or variables used for selection; by default all
            but the sampler's own. `Coreset.take` returns the other variables too.
        focus: Names of variables, or cheap values with one row for each draw, whose means and
            quantiles the coreset matches with priority.
        keep: Indices that must be among the `size` chosen, such as runs already made.
        exclude: Indices that must not be chosen. Nor is any repeat of those draws.
        sample_ndim: 2 if the leading axes are (chain, draw) or (draw, chain), or 1 if the first
            counts draws. It is required where the shapes allow both.
        progress: Whether to show a progress bar.
        throw: Under `jit`, whether bad values raise an error or give NaN weights.
            Outside `jit` they always raise.
    """
    check_key(key)
    method = Auto() if method is None else check_method(method, "method")
    _check_compatibility(
        method,
        kernel,
        has_scores=scores is not None,
        has_focus=focus is not None,
        has_constraints=keep is not None or exclude is not None,
    )

    # 1. Read the sample.
    source = open_sample(
        samples,
        weights=weights,
        scores=scores,
        variables=variables,
        sample_ndim=sample_ndim,
        kernel=kernel.base if isinstance(kernel, Stein) and scores is not None else kernel,
        other_kernels=find_instances(method, Kernel),
    )
    size = check_size(size, source.table.draws)
    _check_resource_limits(source, method, size, (key, kernel, weights, scores))
    sample = apply_constraints(read_sample(source), keep, exclude, size)
    focus, deferred_checks = read_focus(focus, samples, sample)

    with show_progress() if progress else contextlib.nullcontext():
        # 2. Turn any scores into weights.
        target = _debias_for_method(sample, method, size)
        deferred_checks = target.deferred_checks + deferred_checks

        # 3. Summarise the sample, and 4. select from the summary.
        if method.needs_stein_kernel:
            stein_sample = replace(sample, user_kernel=convert_to_kernel(kernel or target.kernel))
            summary = Summary(build_stein_measure(stein_sample), sample.table.draws)
            selection = select_from_summary(key, summary, method, size, progress=progress)
        else:
            selection = select_coreset(
                key,
                apply_focus(target, focus),
                method,
                size,
                is_debiased=scores is not None,
                has_input_weights=sample.weights is not None,
                progress=progress,
            )
        if progress:
            jax.block_until_ready(selection)

    selection = _attach_checks(selection, sample, deferred_checks, throw)
    coreset = Coreset(
        indices=selection.indices,
        weights=selection.weights,
        kernel=target.kernel,
        draws=sample.table.draws,
        sample_shape=sample.table.sample_shape,
        input_weights=sample.weights,
        focus=focus,
        names=sample.table.names,
        fingerprint=compute_fingerprint(sample.table),
    )
    if sample.scores is None:
        return coreset
    selected_scores = jnp.asarray(build_score_matrix(sample.scores.take_rows(selection.indices)))
    return replace(coreset, scores=selected_scores, debiased_weights=target.weights)


def _check_compatibility(
    method: Method, kernel: Any, *, has_scores: bool, has_focus: bool, has_constraints: bool
) -> None:
    name = type(method).__name__
    if method.needs_stein_kernel and not has_scores:
        raise ValueError(
            f"method={name}(...) needs scores=, the gradients of the log density, got scores=None."
        )
    if find_instances(method, Stein) and not method.needs_stein_kernel:
        raise ValueError(
            f"method={name}(...) has a split_kernel, which cannot be Stein, because scores= "
            "become weights before any split."
        )
    if find_instances(kernel, Stein) and not isinstance(kernel, Stein):
        raise ValueError(
            f"kernel={type(kernel).__name__}(...) contains a Stein kernel. A Stein kernel needs "
            "scores=, and cannot be part of a sum or product."
        )
    if has_focus and (method.needs_stein_kernel or find_instances(method, Kernel)):
        raise ValueError(
            f"method={name}(...) has a kernel of its own, and so cannot honour focus=."
        )
    if has_constraints and not method.supports_constraints:
        raise ValueError(
            f"method={name}(...) cannot honour keep= or exclude=. Use the default method."
        )


def _check_resource_limits(source: SampleSource, method: Method, size: int, arguments: Any) -> None:
    """`arguments` are the others of the call, which decide whether it is traced."""
    table = source.table
    point_count = table.draws
    if source.scores is not None and not method.needs_stein_kernel:
        point_count = min(point_count, get_debiased_limit(method, size))
    with use_data_device(table):
        method.check_scale(point_count, size)
        if not should_read_in_chunks(table, method, arguments):
            advice = "Use a Stream, or the default method on a memmap."
            check_sample_memory(table.draws, table.dimension, "thin", advice)


def _debias_for_method(sample: PreparedSample, method: Method, size: int) -> PreparedSample:
    """The sample with the weights that any scores give it, and with the checks on those."""
    if sample.scores is None:
        return sample
    if method.needs_stein_kernel:
        # Here the weights only scale the default kernel.
        checks = check_score_sign(sample)
        target = debias_sample_unchecked(sample)
    else:
        target = debias_sample(sample)
        needs_distinct = sample.weights is None and method.has_distinct_indices
        checks = require_distinct_draws(target.get_weights(), size) if needs_distinct else []
    return replace(target, deferred_checks=target.deferred_checks + checks)


def _attach_checks(
    selection: Selection, sample: PreparedSample, deferred_checks: DeferredChecks, throw: bool
) -> Any:
    """The selection on the sample's device, with its weights, and failing if a check does."""
    indices = move_indices_to_sample(selection.indices, sample.table.leaves)
    weights = make_equal_weights(indices) if selection.weights is None else selection.weights
    if throw:
        return raise_at_run_time(Selection(indices, weights), deferred_checks)
    for failed, _ in deferred_checks:
        weights = jnp.where(failed, jnp.nan, weights)
    return Selection(indices, weights)
