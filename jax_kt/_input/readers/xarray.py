"""xarray's objects, and ArviZ's groups of them: InferenceData in version 0, DataTree since."""

import contextlib
from typing import Any

import numpy as np
import xarray as xr
from jax.tree_util import DictKey
from jaxtyping import Int

from ..layout import DrawLayout, RowSelection
from ..row_labels import RowLabels
from ..schema import Column, VariableSpec
from ..weight_names import CORESET_WEIGHTS
from . import WeightReplacer
from .xarray_dims import Dims, find_sample_dims, is_default_dim


def list_columns(data: Any, label: str, layout: DrawLayout) -> list[Column]:
    if not isinstance(data, xr.Dataset | xr.DataArray):
        data = _get_posterior(_get_groups(data), label)
    dims = find_sample_dims(data, label, layout)
    arrays: dict[tuple[Any, ...], xr.DataArray]
    if isinstance(data, xr.DataArray):
        arrays = {(): data}
    else:
        arrays = {(DictKey(name),): array for name, array in data.data_vars.items()}
    if CORESET_WEIGHTS in data.coords:
        arrays[(DictKey(CORESET_WEIGHTS),)] = data[CORESET_WEIGHTS]
    return [
        _make_column(array, path, dims)
        for path, array in arrays.items()
        if set(dims) <= set(array.dims)
    ]


def get_row_labels(data: Any, label: str, layout: DrawLayout) -> RowLabels:
    if not isinstance(data, xr.Dataset | xr.DataArray):
        data = _get_posterior(_get_groups(data), label)
    return tuple(data.indexes.get(dim) for dim in find_sample_dims(data, label, layout))


def take_rows(data: Any, rows: RowSelection, replace_weights: WeightReplacer) -> Any:
    if isinstance(data, xr.Dataset | xr.DataArray):
        dims = find_sample_dims(data, "samples", rows.layout)
        return _take_group_rows(data, dims, rows, replace_weights)
    groups = _get_groups(data)
    posterior = _get_posterior(groups, "samples")
    dims = find_sample_dims(posterior, "The posterior of samples", rows.layout)
    rows.check_draw_shape(tuple(posterior.sizes[dim] for dim in dims))
    taken = {}
    for name, group in groups.items():
        if set(dims) <= set(group.dims) and _has_posterior_draws(name, group):
            aligned = _align_group(group, posterior, dims, name)
            taken[name] = _take_group_rows(aligned, dims, rows, replace_weights)
        else:
            taken[name] = group.copy()
    if _is_tree(data):
        return type(data).from_dict(taken, name=data.name)
    return type(data)(attrs=data.attrs, **taken)


def _make_column(array: xr.DataArray, path: tuple[Any, ...], dims: Dims) -> Column:
    array = array.transpose(*dims, ...)
    coordinate_dims = array.dims[len(dims) :]
    # Default names say no more than the positions of a plain array's axes.
    is_named = not all(map(is_default_dim, dims))
    variable = VariableSpec(
        path,
        title="" if path or array.name is None else str(array.name),
        axes=tuple((str(dim), tuple(map(str, array[dim].to_numpy()))) for dim in coordinate_dims),
        sample_ndim=len(dims) if is_named else None,
        sample_dims=tuple(map(str, dims)) if is_named else (),
    )
    return Column(variable, array.variable.to_base_variable())


def _take_group_rows(
    data: Any, dims: Dims, rows: RowSelection, replace_weights: WeightReplacer
) -> Any:
    rows.check_draw_shape(tuple(data.sizes[dim] for dim in dims))
    indices = rows.get_host_indices(data)
    if len(dims) == 1:
        taken = data.isel({dims[0]: indices})
    else:
        taken = _take_as_one_chain(data, dims, indices)
    for name, array in taken.data_vars.items() if isinstance(taken, xr.Dataset) else ():
        if set(array.dims) == set(dims):
            weights = replace_weights(VariableSpec((DictKey(name),)), array.values.ravel)
            if weights is not None:
                taken = taken.assign({name: array.copy(data=weights.reshape(array.shape))})
    weights = replace_weights(VariableSpec((DictKey(CORESET_WEIGHTS),)), list)
    if weights is not None and (np.ptp(weights) > 0 or CORESET_WEIGHTS in taken.coords):
        weights = weights.reshape([taken.sizes[dim] for dim in dims])
        taken = taken.assign_coords({CORESET_WEIGHTS: (dims, weights)})
    return taken


def _take_as_one_chain(data: Any, dims: Dims, indices: Int[np.ndarray, " size"]) -> Any:
    """The chosen draws form no grid, so they become one chain, as ArviZ needs both axes."""
    chain_dim, draw_dim = dims
    chain_indices, draw_indices = np.unravel_index(indices, [data.sizes[dim] for dim in dims])
    sources = {}
    for dim, dim_indices in zip(dims, (chain_indices, draw_indices), strict=True):
        name = f"source_{dim}"
        if name in data.coords:
            # A coreset of a coreset still points to the sampler's own draws.
            sources[name] = (draw_dim, data[name].to_numpy()[draw_indices])
        else:
            sources[name] = (draw_dim, data[dim].to_numpy()[dim_indices])
    unlabelled = data.drop_vars([*dims, *sources], errors="ignore")
    # Variables held by JAX cannot be indexed in pairs, and lazy ones should load few draws.
    unlabelled = unlabelled.isel({draw_dim: draw_indices}).as_numpy()
    new_draws = np.arange(len(indices))
    indexers = {
        chain_dim: xr.Variable(dims, chain_indices[None]),
        draw_dim: xr.Variable(dims, new_draws[None]),
    }
    return unlabelled.isel(indexers).assign_coords({chain_dim: [0], draw_dim: new_draws} | sources)


def _has_posterior_draws(name: str, group: xr.Dataset) -> bool:
    """Prior and warm-up groups have other draws, and PyMC's SMC statistics count stages."""
    counts_stages = name == "sample_stats" and {"beta", "log_marginal_likelihood"} <= set(group)
    return name == "log_prior" or not (counts_stages or {"prior", "warmup"} & set(name.split("_")))


def _is_tree(data: Any) -> bool:
    return hasattr(data, "subtree")


def _get_groups(data: Any) -> dict[str, xr.Dataset]:
    if _is_tree(data):
        return {node.relative_to(data): node.to_dataset() for node in data.subtree}
    return {name: data[name] for name in data.groups()}


def _get_posterior(groups: dict[str, xr.Dataset], label: str) -> xr.Dataset:
    if "posterior" in groups:
        return groups["posterior"]
    # Indexing a tree gives one of its groups as a tree of its own.
    if list(groups) == ["."]:
        return groups["."]
    raise ValueError(
        f"{label} has no posterior group, only {[key for key in groups if key != '.']}. "
        "Pass the group to thin."
    )


def _align_group(group: xr.Dataset, posterior: xr.Dataset, dims: Dims, name: str) -> xr.Dataset:
    """The group's draws in the posterior's order: by label if possible, else by position."""
    for dim in dims:
        if dim in group.indexes and not group.indexes[dim].equals(posterior.get_index(dim)):
            with contextlib.suppress(KeyError):
                group = group.sel({dim: posterior.get_index(dim)})
        if group.sizes[dim] != posterior.sizes[dim]:
            raise ValueError(
                f"The group {name} has {group.sizes[dim]} along {dim!r} and the posterior has "
                f"{posterior.sizes[dim]}, so their draws cannot be kept aligned. Remove that "
                "group, or select the same draws in both."
            )
    return group
