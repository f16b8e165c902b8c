"""Remove the bias from the summary of a stream that has scores."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from .._backend.arrays import AnyArray, get_array_namespace, move_to_host
from .._debias.debias import compute_debiased_weights
from .._debias.diagnostics import Diagnostics, require_valid_fit
from .._debias.distinct import cap_to_distinct, require_distinct_draws
from .._input.pipeline import open_sample, read_sample
from .._input.sample import PreparedSample
from .._input.schema import Schema
from .._validation import DeferredChecks, is_traced
from .stream_state import WITH_SCORES, LevelBuffer, StreamState


def debias_buffer(
    summary: LevelBuffer, state: StreamState, size: int, schema: Schema
) -> tuple[LevelBuffer, PreparedSample, DeferredChecks]:
    """The summary with any bias removed, and its points as a sample about the stream's origin.

    `schema` names the coordinates in error messages.
    """
    # If the stream is an argument of `jit` or the carry of a loop, this is known only at run time.
    has_scores = move_to_host(state.scored) == WITH_SCORES
    sample = read_sample(open_sample(summary.points, weights=summary.weights, sample_ndim=1))
    if not is_traced(has_scores) and not has_scores:
        return summary, sample, []

    if is_traced(has_scores):
        debias = jax.jit(_debias_summary)
        placeholder = jax.tree.map(jnp.zeros_like, jax.eval_shape(debias, summary))
        debiased, diagnostics = lax.cond(has_scores, lambda: debias(summary), lambda: placeholder)
    else:
        debiased, diagnostics = _debias_summary(summary)
    deferred_checks = require_valid_fit(diagnostics, sample.table._replace(names=schema).labels)

    xp = get_array_namespace(debiased, has_scores if is_traced(has_scores) else None)
    must_be_distinct = has_scores & ~state.weighted
    deferred_checks += require_distinct_draws(xp.where(must_be_distinct, debiased, 0), size)
    weights = xp.where(must_be_distinct, cap_to_distinct(debiased, size), debiased)
    # The corrected weights refer to the biased draws, so the debiased weights replace them too.
    summary = summary._replace(
        weights=xp.where(has_scores, weights, summary.weights).astype(summary.weights.dtype),
        signed=xp.where(has_scores, weights, summary.signed).astype(summary.signed.dtype),
    )
    weights = xp.where(has_scores, weights, sample.get_weights())
    return summary, replace(sample, weights=weights), deferred_checks


def _debias_summary(summary: LevelBuffer) -> tuple[Float[AnyArray, " n"], Diagnostics]:
    """The boundary check counts a chain's visits to a tail, so it gets the draws in their order."""
    xp: Any = jnp if is_traced(summary) else np
    high_words, low_words = xp.asarray(summary.positions).T
    order = xp.lexsort([low_words, high_words])
    points, weights, scores = (
        xp.asarray(array)[order] for array in (summary.points, summary.weights, summary.scores)
    )
    sample = read_sample(open_sample(points, weights=weights, scores=scores, sample_ndim=1))
    debiased, diagnostics = compute_debiased_weights(sample)
    return debiased[xp.argsort(order)], diagnostics
