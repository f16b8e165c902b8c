"""Find the dimensions of an xarray object that count draws."""

from typing import Any

import xarray as xr

from ..layout import DrawLayout

Dims = tuple[Any, ...]

_CHAIN_NAMES = {"chain", "chains", "walker", "walkers"}
_DRAW_NAMES = {
    *("draw", "draws", "sample", "samples", "__sample__", "particle", "particles"),
    *("realization", "realizations", "realisation", "realisations"),
    *("member", "members", "member_id", "ensemble", "ensemble_member", "ens", "number"),
}


def find_sample_dims(data: xr.Dataset | xr.DataArray, label: str, layout: DrawLayout) -> Dims:
    """The draw dimensions: by name, else by the sample's size, else by position if allowed."""
    variables = layout.schema.variables if layout.schema else ()
    known_dims = next((spec.sample_dims for spec in variables if spec.sample_dims), ())
    coordinate_dims = {name for spec in variables for name, _ in spec.axes or ()}
    candidates = [dim for dim in data.dims if dim not in coordinate_dims or is_default_dim(dim)]

    named_dims = _find_named_dims(candidates)
    if known_dims and set(known_dims) <= set(data.dims) and not set(known_dims) < set(named_dims):
        return known_dims
    leading_dims = _find_leading_dims(data, layout.sample_ndim or len(layout.sample_shape) or 1)
    if layout.sample_ndim == 2 and set(named_dims) < set(leading_dims):
        return leading_dims
    if named_dims:
        return named_dims

    has_chains = any(str(dim).casefold() in _CHAIN_NAMES for dim in data.dims)
    leading_shape = tuple(data.sizes[dim] for dim in leading_dims)
    if layout.sample_shape and leading_shape == layout.sample_shape:
        return leading_dims
    if not has_chains:
        if leading_dims and (layout.sample_ndim or all(map(is_default_dim, leading_dims))):
            return leading_dims
        if len(candidates) > 1:
            candidates = [dim for dim in candidates if data.sizes[dim] == layout.draw_count]
        if len(candidates) == 1:
            return (candidates[0],)
    raise ValueError(
        f"{label} has dimensions {dict(data.sizes)}, and it is not clear which count draws. "
        "Rename that dimension to 'draw', as in data.rename(run='draw'), or two of them to "
        "'chain' and 'draw'."
    )


def is_default_dim(dim: Any) -> bool:
    """True for the names that xarray gives to the axes of a plain array."""
    return str(dim).startswith("dim_") and str(dim).removeprefix("dim_").isdigit()


def _find_named_dims(dims: list[Any]) -> Dims:
    chain_dims = [dim for dim in dims if str(dim).casefold() in _CHAIN_NAMES]
    draw_dims = [dim for dim in dims if str(dim).casefold() in _DRAW_NAMES]
    if "draw" in dims:
        draw_dims = ["draw"]
    if "draw" in dims and "chain" in dims:
        chain_dims = ["chain"]
    return (*chain_dims, *draw_dims) if len(draw_dims) == 1 and len(chain_dims) <= 1 else ()


def _find_leading_dims(data: xr.Dataset | xr.DataArray, ndim: int) -> Dims:
    """The first `ndim` dimensions, if all the variables that have so many agree on them."""
    arrays = [data] if isinstance(data, xr.DataArray) else data.data_vars.values()
    leading_dims = {array.dims[:ndim] for array in arrays if array.ndim >= ndim}
    return leading_dims.pop() if len(leading_dims) == 1 else ()
