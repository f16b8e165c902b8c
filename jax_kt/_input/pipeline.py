"""From what users pass to a validated sample. Every public function takes these steps:

    source = open_sample(samples, ...)     # select columns and check shapes
    with use_data_device(source.table):    # check resource limits, which need only shapes
        ...
    sample = read_sample(source)           # read weights and check values

`open_sample` reads no large numeric array, so a call that cannot finish fails at once.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from .._backend.dispatch import get_device
from .._kernels.bandwidth import HasBandwidth
from .._kernels.base import (
    Kernel,
    KernelLike,
    convert_to_kernel,
    convert_to_tiled_kernel,
    find_instances,
)
from .._kernels.stein import Stein
from .._validation import DeferredChecks
from .bookkeeping import reject_unnamed_stan_columns, reject_warm_up_rows
from .columns import (
    find_weight_column,
    is_column_name,
    select_named_columns,
    select_parameter_columns,
    select_schema_columns,
)
from .containers import list_columns, read_row_labels
from .invalid_rows import fill_invalid_rows
from .layout import DrawLayout, check_sample_ndim, infer_sample_ndim, reject_list_of_draws
from .matching import match_schema
from .sample import PreparedSample
from .schema import Column, Schema
from .scores import open_scores
from .table import Table
from .tabulation import (
    build_numeric_table,
    build_table,
    encode_columns,
    get_value_shape,
    read_aligned_values,
)
from .weights import (
    NONNEGATIVE_WEIGHTS,
    WeightRange,
    has_log_scale,
    normalise_weights,
    require_no_weight_columns,
)


class Reference(NamedTuple):
    """What an earlier sample determines about the one that is being opened."""

    schema: Schema | None = None
    """The earlier sample's variables, which are looked up by name."""
    layout: DrawLayout | None = None
    """The layout of the draws, if they are the same draws again."""
    is_peer: bool = False
    """Whether the two samples are compared, so that neither may have a variable of its own."""


class SampleSource(NamedTuple):
    """A sample whose columns are selected and aligned, but whose values are not yet checked."""

    table: Table
    weights: Table | None
    has_log_weights: bool
    scores: Table | None
    kernel: Kernel | None
    all_kernels: list[Kernel]
    """Every kernel that will be applied to the points."""
    deferred_checks: DeferredChecks


class _ColumnSelection(NamedTuple):
    columns: list[Column]
    is_default: bool
    """Whether neither `variables` nor an earlier sample determined them."""


_NO_REFERENCE = Reference()


def open_sample(
    samples: PyTree,
    label: str = "samples",
    *,
    weights: Any = None,
    scores: PyTree | None = None,
    variables: Any = None,
    sample_ndim: int | None = None,
    kernel: KernelLike | None = None,
    other_kernels: Sequence[Kernel] = (),
    reference: Reference = _NO_REFERENCE,
) -> SampleSource:
    """Select the columns of a container, and align its weights and scores with them.

    The arguments of `thin` keep their names and meanings here.

    Args:
        label: The name of `samples` in error messages.
        other_kernels: Any more kernels that will be applied to the points.
        reference: An earlier sample. By default it is the one that a kernel was fitted to.
    """
    check_sample_ndim(sample_ndim)
    kernel = None if kernel is None else convert_to_kernel(kernel)
    all_kernels = [*other_kernels] if kernel is None else [*other_kernels, kernel]
    scaled_kernels = find_instances(all_kernels, HasBandwidth)
    kernel_schema = next((scaled.names for scaled in scaled_kernels if scaled.names), None)
    schema = reference.schema or kernel_schema
    required_schema = None if reference.is_peer and not kernel_schema else schema
    layout = reference.layout or DrawLayout(schema=schema, sample_ndim=sample_ndim)

    columns = list_columns(samples, label, layout)
    reject_list_of_draws(samples, columns, label, 1 if reference.layout else sample_ndim)
    row_labels = read_row_labels(samples, label, layout)
    if scores is None and schema is None:
        reject_warm_up_rows(columns, label)
    weight_name = weights if is_column_name(weights) else None
    weight_column = find_weight_column(columns, weight_name, schema, label)
    selection = _select_columns(columns, weight_column, variables, required_schema, label)

    encoded = encode_columns(selection.columns, label, schema)
    if reference.layout is None:
        dimension = max((scaled.bandwidth.size for scaled in scaled_kernels), default=0)
        layout = _infer_layout(layout, encoded, dimension, label)
    table = build_table(encoded, label, layout)._replace(row_labels=row_labels)
    if schema is None:
        reject_unnamed_stan_columns(table)
    deferred_checks = []
    if selection.is_default:
        deferred_checks = require_no_weight_columns(table, schema.variable_keys if schema else [])
    if required_schema and variables is None:
        rule = f"{label} must have the same leaves and coordinates as before"
        table = match_schema(table, required_schema, rule)
    if kernel_schema and set(table.names.variable_keys) == set(kernel_schema.variable_keys):
        table = match_schema(table, kernel_schema, f"{label} must have the variables of the kernel")
    if weight_column is not None:
        table = table._replace(names=table.names._replace(weights=weight_column.variable.key))

    weight_table = None
    has_log_weights = False
    if weights is not None and weight_name is None:
        weight_label = "weights" if label in ("samples", "batch") else f"{label}'s weights"
        weight_table = read_aligned_values(weights, table, weight_label)
    elif weight_column is not None:
        weight_table = build_numeric_table([weight_column], label, table.layout)
        has_log_weights = has_log_scale(weight_column.variable, label)

    score_table = None
    if scores is not None:
        score_table = open_scores(scores, table, is_reordered=_is_reordered(table, columns))
    return SampleSource(
        table=table,
        weights=weight_table,
        has_log_weights=has_log_weights,
        scores=score_table,
        kernel=kernel,
        all_kernels=all_kernels,
        deferred_checks=deferred_checks,
    )


def use_data_device(*tables: Table) -> contextlib.AbstractContextManager[Any]:
    """A context in which resource limits are those of the device that holds the data."""
    device = get_device([leaf for table in tables for leaf in table.leaves])
    return jax.default_device(device) if device else contextlib.nullcontext()


def read_sample(
    source: SampleSource,
    weight_range: WeightRange = NONNEGATIVE_WEIGHTS,
    *,
    points_include_scores: bool = False,
) -> PreparedSample:
    """Normalise the weights, and check the values and the kernels.

    Args:
        weight_range: The weights that the caller accepts.
        points_include_scores: Whether a `Stein` kernel may go without `scores=`, because each
            point is a draw followed by its score.
    """
    lacks_scores = source.scores is None and bool(find_instances(source.all_kernels, Stein))
    if lacks_scores and not points_include_scores:
        raise ValueError(
            "A Stein kernel needs scores=, the log density's gradients, but scores is None."
        )
    deferred_checks = list(source.deferred_checks)

    weights = None
    log2_unit = 0.0
    if source.weights is not None:
        normalised = normalise_weights(source.weights, source.has_log_weights, weight_range)
        weights = normalised.values
        log2_unit = normalised.log2_unit
        deferred_checks += normalised.deferred_checks

    scores = None
    if source.scores is not None:
        scores = fill_invalid_rows(source.scores, weights)
        deferred_checks += scores.require_finite()

    for kernel in source.all_kernels:
        dimension = source.table.dimension
        if lacks_scores and isinstance(kernel, Stein):
            dimension //= 2
        deferred_checks += convert_to_tiled_kernel(kernel).check_parameters(dimension)

    table = fill_invalid_rows(source.table, weights)
    deferred_checks += table.require_finite()
    supports_centring = all(
        convert_to_tiled_kernel(kernel).supports_centring for kernel in source.all_kernels
    )
    return PreparedSample(
        table=table,
        weights=weights,
        scores=scores,
        user_kernel=source.kernel,
        centred=supports_centring and not lacks_scores,
        deferred_checks=deferred_checks,
        log2_unit=log2_unit,
        unfilled_table=None if weights is None else source.table,
    )


def _select_columns(
    columns: list[Column],
    weight_column: Column | None,
    variables: Any,
    schema: Schema | None,
    label: str,
) -> _ColumnSelection:
    candidates = [column for column in columns if column is not weight_column]
    if variables is not None:
        named_columns = select_named_columns(candidates, variables, "variables", label)
        return _ColumnSelection(named_columns, is_default=False)
    if schema and (known_columns := select_schema_columns(candidates, schema)):
        return _ColumnSelection(known_columns, is_default=False)
    parameters = [
        column for column in select_parameter_columns(columns) if column is not weight_column
    ]
    return _ColumnSelection(parameters, is_default=True)


def _infer_layout(
    layout: DrawLayout, columns: list[Column], kernel_dimension: int, label: str
) -> DrawLayout:
    """`layout` with the `sample_ndim` of the columns that do not determine their own."""
    own_ndims = {column.variable.sample_ndim for column in columns}
    if layout.sample_ndim == 2 and layout.schema is None and 1 in own_ndims:
        raise ValueError(
            f"sample_ndim is 2, but {label} has one axis of draws. A frame has a row for each "
            "draw, and an xarray object needs dimensions named 'chain' and 'draw'."
        )
    if own_ndims != {None}:
        return layout
    shapes = [get_value_shape(column) for column in columns]
    return layout._replace(sample_ndim=infer_sample_ndim(shapes, layout, kernel_dimension, label))


def _is_reordered(table: Table, columns: list[Column]) -> bool:
    keys = table.names.variable_keys
    key_set = set(keys)
    return keys != [column.variable.key for column in columns if column.variable.key in key_set]
