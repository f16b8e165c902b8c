"""`focus=`: values whose distribution the coreset must match more closely than the draws'."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._kernels.base import Kernel, convert_to_tiled_kernel
from .._kernels.default.focused import FocusedKernel, fit_focus_parameters
from .._validation import DeferredChecks, require_each
from .invalid_rows import fill_invalid_rows
from .lazy_matrix import LazyMatrix
from .sample import PreparedSample
from .schema import Schema, VariableSpec
from .table import Table
from .tabulation import read_aligned_values, read_named_values

# In few dimensions the Gaussian term would otherwise dominate the term for quantiles.
_FOCUS_TERM_SCALES = {"gaussian": 0.05, "ranks": 4.0}


class _IntegerKernel(Kernel):
    """Restores the dtype of integer or Boolean draws, which share a float matrix with the focus."""

    kernel: Kernel
    dtype: np.dtype = eqx.field(static=True)

    def __call__(self, x: Float[Array, " d"], y: Float[Array, " d"]) -> Float[Array, ""]:
        return self.kernel(x.astype(self.dtype), y.astype(self.dtype))


def read_focus(
    focus: Any, samples: PyTree, sample: PreparedSample
) -> tuple[list[Any] | None, DeferredChecks]:
    """The leaves of some named variables, or of values beside the sample."""
    if focus is None:
        return None, []
    names = [focus] if isinstance(focus, str) else focus
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        values = read_named_values(samples, names, sample.table, "focus")
    else:
        values = read_aligned_values(focus, sample.table, "focus")
    values = fill_invalid_rows(values, sample.weights)
    leaves = [leaf[:] if isinstance(leaf, LazyMatrix) else leaf for leaf in values.leaves]
    return leaves, values.require_finite() + _require_exact_as_floats(sample)


def apply_focus(sample: PreparedSample, focus: list[Any] | None) -> PreparedSample:
    """The sample with the focus as its last columns, and a kernel that emphasises those."""
    if focus is None:
        return sample
    values = _build_focus_sample(focus, sample)
    if not sample.centred:
        # The draws must reach their kernel unchanged, so the focus is centred separately.
        values = _build_focus_sample([values.compute_points()], sample)
    draw_kernel = sample.kernel
    if _has_integer_points(sample):
        draw_kernel = _IntegerKernel(draw_kernel, sample.centring.dtype)
    draw_kernel = convert_to_tiled_kernel(draw_kernel)
    focus_kernel = values.default_kernel.scale_terms(_FOCUS_TERM_SCALES)
    parameters = fit_focus_parameters(
        draw_kernel=sample.centring.translate_kernel(draw_kernel),
        focus_kernel=values.centring.translate_kernel(focus_kernel),
        pilot=sample.centring.compute_points(sample.pilot),
        pilot_values=values.centring.compute_points(values.table.take_rows(sample.pilot_rows)),
    )
    kernel = FocusedKernel(draw_kernel, focus_kernel, parameters.emphasis, parameters.regression)
    schema = sample.table.names
    table = sample.table._replace(
        leaves=sample.table.leaves + values.table.leaves,
        names=schema._replace(variables=schema.variables + values.table.names.variables),
    )
    return replace(sample, table=table, scores=None, user_kernel=kernel)


def _build_focus_sample(leaves: list[Any], sample: PreparedSample) -> PreparedSample:
    variables = tuple(VariableSpec(shape=leaf.shape[1:]) for leaf in leaves)
    return PreparedSample(Table(leaves, Schema(variables), "focus"), sample.weights)


def _has_integer_points(sample: PreparedSample) -> bool:
    return not sample.centred and sample.centring.dtype.kind != "f"


def _require_exact_as_floats(sample: PreparedSample) -> DeferredChecks:
    if not _has_integer_points(sample):
        return []
    dtype = jax.dtypes.canonicalize_dtype(float)
    limit = 2.0 ** (np.finfo(dtype).nmant + 1)
    extremes = sample.centring.compute_points(sample.table.compute_extremes())
    return require_each(
        abs(extremes.astype(dtype)) < limit,
        extremes,
        f"With focus=, the integers in {sample.table.label} must be below {limit:.0f} in magnitude",
        advice="Recode them as smaller integers, or enable jax_enable_x64.",
    )
