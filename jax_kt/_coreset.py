"""`Coreset`, the result of `thin`, and how to open the sample that it was selected from."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from ._backend.arrays import AnyArray
from ._debias.debias import debias_sample
from ._input.containers import list_array_shapes, take_container_rows
from ._input.layout import DrawLayout, RowSelection, infer_stream_layout
from ._input.pipeline import Reference, SampleSource, open_sample
from ._input.sample import PreparedSample
from ._input.schema import Schema, VariableSpec
from ._input.weight_names import CORESET_WEIGHTS
from ._input.weights import WeightReplacement
from ._kernels.base import Kernel, KernelLike
from ._validation import DeferredChecks, format_value, is_traced, require


class Coreset(eqx.Module):
    """The draws that `thin` selected, with their weights.

    A coreset is a pytree, so it passes through `jax.jit` and `jax.vmap`. Use `take` to get the
    draws themselves.

    Attributes:
        indices: The ascending indices of the selected draws. If the input had two axes of draws,
            they index those axes flattened in row-major order.
        weights: One weight for each index. They sum to 1, and already account for the input's
            weights and scores.
        kernel: The kernel that was used, without any `focus=` term. It acts on the input's own
            coordinates.
        draws: The number of draws in the input, or `None` for a stream's coreset under `jit`.
        sample_shape: The lengths of the input's two axes of draws, or `()` if it had one.
        input_weights: The input's weights, scaled so that the largest is 1, or `None`.
        scores: With `scores=`, the score of each selected draw as one vector.
        weights_dropped: For a stream's coreset, whether the stream had weights. It does not store
            them, so `reweight` and `report` need them again.
        scores_dropped: For a stream's coreset, whether the stream had scores, which those
            functions also need again.
        debiased_weights: With `scores=`, the weight that debiasing gave to each draw of the input.
        focus: With `focus=`, its values at every draw, which `reweight` also uses.
        fingerprint: Eight rows of the input, by which `estimate` detects a different sample.
    """

    indices: Int[Array, "*batch size"]
    weights: Float[Array, "*batch size"]
    kernel: Kernel
    draws: int | None = eqx.field(static=True)
    sample_shape: tuple[int, ...] = eqx.field(static=True, default=())
    input_weights: Float[AnyArray, "*batch n"] | None = None
    scores: Float[Array, "*batch size d"] | None = None
    weights_dropped: Bool[Array, "*batch"] | None = None
    debiased_weights: Float[AnyArray, "*batch n"] | None = None
    focus: list[Shaped[AnyArray, "*batch n k"]] | None = None
    names: Schema | None = eqx.field(static=True, default=None, repr=False)
    scores_dropped: Bool[Array, "*batch"] | None = None
    fingerprint: Float[AnyArray, "*batch rows columns"] | None = eqx.field(default=None, repr=False)

    @property
    def variables(self) -> list[str]:
        """The variables used for selection, by name, in the order of the kernel's coordinates."""
        return self.names.variable_keys if self.names else []

    def take(self, samples: PyTree) -> PyTree:
        """Get the selected rows of `samples`, or of other data with one row for each draw.

        Args:
            samples: An array, a pytree of arrays, a data frame, or an xarray or ArviZ object.

        Returns:
            A container with the type, structure, labels and dtypes of `samples`. Arrays of shape
            (chain, draw, ...) become (size, ...), and xarray and ArviZ objects become one chain.
            A column that held the sample's weights holds the coreset's weights instead. In xarray
            and ArviZ objects, unequal weights also become the coordinate `coreset_weight`.
        """
        return take_container_rows(
            samples, _get_row_selection(samples, self), self._replace_weights
        )

    def _replace_weights(self, variable: VariableSpec, get_values: Callable[[], Any]) -> Any:
        """New values for a variable that holds the sample's weights, and otherwise None."""
        if variable.name == CORESET_WEIGHTS and np.ptp(np.asarray(self.weights)) > 0:
            return np.asarray(self.weights)
        flags = [flag for flag in (self.weights_dropped, self.scores_dropped) if flag is not None]
        is_weighted_stream = is_traced(flags) or any(flag.any() for flag in flags)
        if self.input_weights is None and not is_weighted_stream:
            # Weights that `thin` did not use still apply to the chosen draws.
            return None
        replacement = WeightReplacement(self.names, self.input_weights, self.indices, self.weights)
        return replacement.get_new_values(variable, get_values)


def open_coreset_sample(
    samples: PyTree,
    coreset: Any,
    *,
    weights: Any = None,
    scores: PyTree | None = None,
    kernel: KernelLike | None = None,
) -> SampleSource:
    """`open_sample` for the sample that `coreset` was chosen from.

    The variables and layout are the coreset's, and so by default are the weights and the kernel.
    """
    if not isinstance(coreset, Coreset):
        raise TypeError(f"coreset must be the Coreset from thin, got {format_value(coreset)}.")
    if coreset.indices.ndim != 1:
        raise TypeError(
            f"coreset must be one coreset, got a batch with indices of shape "
            f"{coreset.indices.shape}. Select one with jax.tree.map, or use jax.vmap."
        )
    source = open_sample(
        samples,
        weights=coreset.input_weights if weights is None else weights,
        scores=scores,
        kernel=coreset.kernel if kernel is None else kernel,
        reference=Reference(coreset.names, _get_row_selection(samples, coreset).layout),
    )
    deferred_checks = _require_complete_target(coreset, source, has_new_weights=weights is not None)
    return source._replace(deferred_checks=source.deferred_checks + deferred_checks)


def get_target_sample(sample: PreparedSample, coreset: Coreset | None) -> PreparedSample:
    """What the coreset represents: its sample, with the weights that any scores give it."""
    if sample.scores is not None:
        return debias_sample(sample)
    if coreset is not None and coreset.debiased_weights is not None:
        return replace(sample, weights=coreset.debiased_weights)
    return sample


def _require_complete_target(
    coreset: Coreset, source: SampleSource, *, has_new_weights: bool
) -> DeferredChecks:
    """Require the weights and scores that define the coreset's target, if it does not hold them."""
    if has_new_weights and source.scores is None and coreset.debiased_weights is not None:
        raise ValueError(
            "weights= is given, but scores is None. New weights for a coreset that was made with "
            "scores need scores= too."
        )
    deferred_checks = []
    if source.weights is None and coreset.weights_dropped is not None:
        message = (
            "weights is None, but coreset is from a weighted stream. Pass all of its weights as "
            "weights=."
        )
        deferred_checks += require(~coreset.weights_dropped, message)
    if source.scores is None and coreset.debiased_weights is None:
        # Under `jit`, a stream's coreset has no `scores`, and only the flag says that it had any.
        has_scores = np.array(coreset.scores is not None)
        if coreset.scores_dropped is not None:
            has_scores = coreset.scores_dropped
        message = (
            "scores is None, but coreset is from a stream with scores. Pass all of them as scores=."
        )
        deferred_checks += require(~has_scores, message)
    return deferred_checks


def _get_row_selection(samples: PyTree, coreset: Coreset) -> RowSelection:
    layout = DrawLayout(coreset.draws, coreset.sample_shape, coreset.names)
    rows = RowSelection(coreset.indices, layout)
    is_from_stream = coreset.weights_dropped is not None
    if not is_from_stream or coreset.names is None:
        return rows
    return rows._replace(
        layout=infer_stream_layout(rows, list_array_shapes(samples), coreset.names)
    )


def make_equal_weights(indices: Int[Array, " size"]) -> Float[Array, " size"]:
    weights = np.full(len(indices), 1 / len(indices), jax.dtypes.canonicalize_dtype(float))
    # Where several devices hold the indices, uncommitted weights can follow them.
    is_committed = isinstance(indices, jax.Array) and not is_traced(indices) and indices.committed
    is_on_one_device = is_committed and len(indices.devices()) == 1
    return jax.device_put(weights, indices.device if is_on_one_device else None)
