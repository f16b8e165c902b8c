"""Open two samples that are compared with each other."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import PyTree

from .._kernels.base import Kernel
from .categorical import set_levels
from .containers import list_array_shapes
from .layout import infer_first_sample_ndim
from .matching import is_positional_match_safe, match_schema, split_like
from .pipeline import Reference, SampleSource, open_sample

_RULE = "x and y must have the same leaves and coordinates"


def open_sample_pair(
    x: PyTree,
    y: PyTree,
    *,
    x_weights: Any = None,
    y_weights: Any = None,
    variables: Any = None,
    sample_ndim: int | None = None,
    kernel: Kernel | None = None,
    other_kernels: Sequence[Kernel] = (),
) -> tuple[SampleSource, SampleSource]:
    """`open_sample` for two samples, which then have the same columns in the same order."""
    first = open_sample(
        x,
        "x",
        weights=x_weights,
        variables=variables,
        sample_ndim=infer_first_sample_ndim(
            list_array_shapes(x), list_array_shapes(y), sample_ndim
        ),
        kernel=kernel,
        other_kernels=other_kernels,
    )
    second = open_sample(
        y,
        "y",
        weights=y_weights,
        variables=variables,
        sample_ndim=sample_ndim,
        kernel=kernel,
        other_kernels=other_kernels,
        reference=Reference(first.table.names, is_peer=True),
    )
    first_table = set_levels(first.table, _merge_levels(first, second), _RULE)
    by_position = is_positional_match_safe(first_table.names, second.table.names)
    second_table = match_schema(second.table, first_table.names, _RULE, by_position=by_position)
    return (
        first._replace(table=first_table),
        second._replace(table=split_like(second_table, first_table)),
    )


def _merge_levels(first: SampleSource, second: SampleSource) -> dict[str, tuple[str, ...]]:
    """For each categorical variable, the levels that occur in either sample."""
    levels: dict[str, tuple[str, ...]] = {}
    for variable in (*first.table.names.variables, *second.table.names.variables):
        if variable.levels is not None:
            levels[variable.key] = tuple(sorted({*levels.get(variable.key, ()), *variable.levels}))
    return levels
