"""`error_curve`: the error of thinning at each of several sizes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray, PyTree

from .._input.pipeline import open_sample
from .._kernels.base import KernelLike
from .._methods.auto.method import SharedAuto
from .._methods.base import Method
from .._thin import thin
from .._validation import check_key, check_size
from .display import ESTIMATE_NOTE, SUMMARY_NOTE, TableData, TableDisplayMixin, format_discrepancy
from .plots import plot_curves
from .reference import (
    compute_mmds,
    estimate_kernel_variance,
    read_host_sample,
    select_standard_indices,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class ErrorCurve(TableDisplayMixin):
    """The result of `error_curve`: the MMD to a sample at several coreset sizes.

    It prints as a table, and renders as one in notebooks.

    Attributes:
        sizes: The sizes, in ascending order.
        mmd: The MMD of the coreset of each size.
        standard_mmd: The MMD of standard thinning, which keeps evenly spaced draws.
        independent_mmd: The root mean square MMD of as many independent draws from the sample.
        estimated: Whether `mmd` and `standard_mmd` were measured against a summary of the sample,
            as they are for long samples. They are then slightly too high.
    """

    sizes: Int[np.ndarray, " sizes"]
    mmd: Float[np.ndarray, " sizes"]
    standard_mmd: Float[np.ndarray, " sizes"]
    independent_mmd: Float[np.ndarray, " sizes"]
    estimated: bool

    def plot(self) -> "Figure":
        """Plot the three curves on logarithmic axes, and return the Matplotlib figure."""
        y_label = "MMD to the sample (estimated)" if self.estimated else "MMD to the sample"
        return plot_curves(self.sizes, self._get_curves(), y_label)

    def _get_curves(self) -> dict[str, Float[np.ndarray, " sizes"]]:
        return {
            "coreset": self.mmd,
            "standard thinning": self.standard_mmd,
            "independent draws": self.independent_mmd,
        }

    def _build_table(self) -> TableData:
        rows = [
            [
                f"{size:,}",
                format_discrepancy(self.mmd[index], is_estimated=self.estimated),
                format_discrepancy(self.standard_mmd[index], is_estimated=self.estimated),
                format_discrepancy(self.independent_mmd[index], is_estimated=True),
            ]
            for index, size in enumerate(self.sizes)
        ]
        notes = [ESTIMATE_NOTE, SUMMARY_NOTE] if self.estimated else [ESTIMATE_NOTE]
        return TableData("MMD to the sample", [["size", *self._get_curves()], *rows], notes)


def error_curve(
    key: PRNGKeyArray,
    samples: PyTree,
    sizes: Iterable[int],
    *,
    kernel: KernelLike | None = None,
    method: Method | None = None,
    weights: Any = None,
    variables: Sequence[str] | None = None,
    sample_ndim: int | None = None,
) -> ErrorCurve:
    """Thin to each of `sizes` and measure the MMD, to help choose a size.

    With the default method, the sizes share compiled programs. The errors are then typical of
    those of `thin`, but not identical to them. This function cannot run under `jax.jit`.

    Args:
        key: A JAX PRNG key.
        samples: An array, or any container that `thin` accepts.
        sizes: The coreset sizes to compare, such as `[25, 100, 400]`.
        kernel: The kernel for both thinning and the MMD; by default that of `thin`.
        method: The thinning method; by default that of `thin`.
        weights: One non-negative weight for each draw, or the name of their column, as for `thin`.
        variables: The names of the variables to use, as for `thin`.
        sample_ndim: The number of leading axes that index draws, as for `thin`.

    Returns:
        An `ErrorCurve`, which prints as a table and has a `plot` method.
    """
    check_key(key)
    if not isinstance(sizes, Iterable):
        raise TypeError(f"sizes must list several sizes, such as [25, 100, 400], got {sizes!r}.")
    options = {
        "kernel": kernel,
        "weights": weights,
        "variables": variables,
        "sample_ndim": sample_ndim,
    }
    source = open_sample(samples, **options)
    sizes = sorted({check_size(size, source.table.draws) for size in sizes})
    if not sizes:
        raise ValueError("sizes is empty. Pass several sizes, such as [25, 100, 400].")
    sample = read_host_sample(source)
    method = SharedAuto(sizes=tuple(sizes)) if method is None else method
    coresets = [thin(key, samples, size, method=method, **options) for size in sizes]
    point_sets = [
        sample.select_draws(coreset.indices, np.asarray(coreset.weights)) for coreset in coresets
    ]
    point_sets += [sample.select_draws(select_standard_indices(sample, size)) for size in sizes]
    mmds = compute_mmds(sample, point_sets)
    mmd_values = np.asarray(mmds.values, float)
    return ErrorCurve(
        sizes=np.array(sizes),
        mmd=mmd_values[: len(sizes)],
        standard_mmd=mmd_values[len(sizes) :],
        independent_mmd=np.sqrt(estimate_kernel_variance(sample) / np.array(sizes)),
        estimated=mmds.is_estimated,
    )
