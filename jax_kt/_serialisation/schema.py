"""The records that a file can hold, and the class and attributes that each one represents.

The keys of `RECORDS` and of each `fields` are written into files, so they never change.

- To rename a class or an attribute, change `Record.cls` or `Field.attribute`.
- To add, remove or redefine a field, edit its record here and add a step in `migrations.py`.

A file can name only these classes, so loading runs no code of the file's choosing.
"""

# Pyright does not know that jaxtyping's annotations are classes, which support `|` at run time.
# pyright: reportOperatorIssue=false

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, PyTreeDef, SequenceKey
from jaxtyping import Bool, Float, Int, Shaped, UInt32

from .._backend.arrays import AnyArray
from .._coreset import Coreset
from .._estimate.estimate import Estimates
from .._estimate.inputs import RunData
from .._estimate.layout import Container, Coordinate, Layout
from .._estimate.population import Population
from .._execution.stream import Stream
from .._execution.stream_state import LevelBuffer, StreamState
from .._input.schema import Schema, VariableSpec
from .._kernels.base import Kernel, Product, Scaled, Sum
from .._kernels.default.kernel import DefaultKernel, Standardisation, TermWeights
from .._kernels.default.marginals import PiecewiseLinear
from .._kernels.default.modes import ModePartition
from .._kernels.default.whitening import Remainder, Whitening
from .._kernels.radial import IMQ, Energy, Gaussian, Laplace, Matern, ScaledGaussian
from .._kernels.separable import BSpline, Sinc, Sobolev
from .._kernels.stein import Stein
from .consistency import check_coreset, check_default_kernel, check_run_data, check_stream


class Field(NamedTuple):
    attribute: str
    annotation: Any
    """Checked on saving and loading. An axis name has one length throughout a record."""


class Record(NamedTuple):
    cls: type
    fields: dict[str, Field]
    """By stored name."""
    check: Callable[[Any], None] | None = None
    """Raises `ValueError` if an instance is inconsistent in a way that annotations cannot state."""


# What `save` accepts and `load` returns.
ROOT_CLASSES = (Coreset, Stream, Estimates)

_PathKey = DictKey | GetAttrKey | SequenceKey | FlattenedIndexKey
_StoredLeaf = tuple[Shaped[AnyArray, "..."], UInt32[AnyArray, "... 2"] | None]
_BANDWIDTH = {
    "names": Field("names", Schema | None),
    "bandwidth": Field("bandwidth", Float[AnyArray, "..."]),
}
_PARTS = {"parts": Field("parts", tuple[Kernel, ...])}

# The axes `*batch` are those of a result of `vmap`.
RECORDS: dict[str, Record] = {
    "Coreset": Record(
        Coreset,
        {
            "indices": Field("indices", Int[AnyArray, "*batch size"]),
            "weights": Field("weights", Float[AnyArray, "*batch size"]),
            "kernel": Field("kernel", Kernel),
            "draws": Field("draws", int | None),
            "sample_shape": Field("sample_shape", tuple[int, ...]),
            "input_weights": Field("input_weights", Float[AnyArray, "*batch n"] | None),
            "scores": Field("scores", Float[AnyArray, "*batch size d"] | None),
            "weights_dropped": Field("weights_dropped", Bool[AnyArray, "*batch"] | None),
            "scores_dropped": Field("scores_dropped", Bool[AnyArray, "*batch"] | None),
            "debiased_weights": Field("debiased_weights", Float[AnyArray, "*batch n"] | None),
            "focus": Field("focus", list[Shaped[AnyArray, "*batch n _"]] | None),
            "names": Field("names", Schema | None),
            "fingerprint": Field("fingerprint", Float[AnyArray, "*batch rows columns"] | None),
        },
        check_coreset,
    ),
    "Estimates": Record(Estimates, {"data": Field("_stored_data", RunData)}),
    "RunData": Record(
        RunData,
        {
            "population": Field("population", Population),
            "indices": Field("indices", Int[np.ndarray, " runs"]),
            "values": Field("values", Float[np.ndarray, "runs outputs"]),
            "coreset_weights": Field("coreset_weights", Float[np.ndarray, " runs"] | None),
            "layout": Field("layout", Layout),
        },
        check_run_data,
    ),
    "Population": Record(
        Population,
        {
            "matrix": Field("matrix", Shaped[np.ndarray, "n d"]),
            "weights": Field("weights", Float[np.ndarray, " n"]),
            "sample_shape": Field("sample_shape", tuple[int, ...]),
            "labels": Field("labels", tuple[str, ...]),
            "widths": Field("widths", tuple[int, ...]),
        },
    ),
    "Layout": Record(
        Layout,
        {
            "structure": Field("structure", PyTreeDef),
            "containers": Field("containers", tuple[Container, ...]),
        },
    ),
    "Container": Record(
        Container,
        {
            "kind": Field("kind", str),
            "variables": Field("variables", tuple[VariableSpec, ...]),
            "coordinates": Field("coordinates", tuple[Coordinate, ...]),
            "attributes": Field("attributes", tuple[dict[str, str], ...]),
        },
    ),
    "Coordinate": Record(
        Coordinate,
        {
            "name": Field("name", str),
            "dims": Field("dims", tuple[str, ...]),
            "values": Field("values", np.ndarray | list | str),
        },
    ),
    "Names": Record(
        Schema,
        {
            "variables": Field("variables", tuple[VariableSpec, ...]),
            "weights": Field("weights", str | None),
        },
    ),
    "Variable": Record(
        VariableSpec,
        {
            "path": Field("path", tuple[_PathKey, ...]),
            "title": Field("title", str),
            "shape": Field("shape", tuple[int, ...]),
            "axes": Field("axes", tuple[tuple[str, tuple[str, ...]], ...] | None),
            "in_frame": Field("in_frame", bool),
            "sample_ndim": Field("sample_ndim", int | None),
            "sample_dims": Field("sample_dims", tuple[str, ...]),
            "levels": Field("levels", tuple[str, ...] | None),
        },
    ),
    "Stream": Record(
        Stream,
        {
            "format": Field("format", Int[AnyArray, "*batch"]),
            "kernel": Field("kernel", Kernel | None),
            "origins": Field("origins", list[_StoredLeaf] | None),
            "state": Field("state", StreamState),
            "size": Field("size", int),
            "sample_ndim": Field("sample_ndim", int),
            "names": Field("names", Schema),
            "structure": Field("structure", PyTreeDef),
            "shapes": Field("shapes", tuple[tuple[int, ...], ...]),
            "dtypes": Field("dtypes", tuple[np.dtype, ...]),
        },
        check_stream,
    ),
    "Buffers": Record(
        StreamState,
        {
            "seen": Field("seen", UInt32[AnyArray, "*batch 2"]),
            "filled": Field("filled", Int[AnyArray, "*batch"]),
            "exponent": Field("exponent", Int[AnyArray, "*batch"]),
            "weighted": Field("weighted", Bool[AnyArray, "*batch"]),
            "newest": Field("newest", LevelBuffer),
            "occupied": Field("occupied", Bool[AnyArray, "*batch levels"]),
            "levels": Field("levels", LevelBuffer),
            "scored": Field("scored", Int[AnyArray, "*batch"]),
        },
    ),
    "Buffer": Record(
        LevelBuffer,
        {
            "points": Field("points", Shaped[AnyArray, "*levels length d"]),
            "weights": Field("weights", Float[AnyArray, "*levels length"]),
            "signed": Field("signed", Float[AnyArray, "*levels length"]),
            "positions": Field("positions", UInt32[AnyArray, "*levels length 2"]),
            "draws": Field("draws", list[_StoredLeaf]),
            "scores": Field("scores", Float[AnyArray, "*levels length d"]),
        },
    ),
    "Default": Record(
        DefaultKernel,
        {
            "gaussian": Field("gaussian", ScaledGaussian),
            "origin": Field("origin", Float[AnyArray, "*batch 3 d"]),
            "standardisation": Field("standardisation", Standardisation),
            "whitening": Field("whitening", Whitening),
            "ranked_coordinates": Field("ranked_coordinates", Int[AnyArray, "*batch ranked"]),
            "coordinate_scores": Field("coordinate_scores", PiecewiseLinear),
            "radius_scores": Field("radius_scores", PiecewiseLinear),
            "modes": Field("modes", ModePartition),
            "rank": Field("rank", Float[AnyArray, "*batch"]),
            "falloff": Field("falloff", Float[AnyArray, "*batch"]),
            "weights": Field("weights", TermWeights),
        },
        check_default_kernel,
    ),
    "Standardisation": Record(
        Standardisation,
        {
            "inner_map": Field("inner_map", PiecewiseLinear),
            "outer_slope": Field("outer_slope", Float[AnyArray, "*batch d"]),
            "start": Field("start", Float[AnyArray, "*batch d"]),
        },
    ),
    "PiecewiseLinear": Record(
        PiecewiseLinear,
        {
            "knots": Field("knots", Float[AnyArray, "*batch knots d"]),
            "slopes": Field("slopes", Float[AnyArray, "*batch knots-1 d"]),
        },
    ),
    "Whitening": Record(
        Whitening,
        {
            "matrix": Field("matrix", Float[AnyArray, "*batch r d"]),
            "remainder": Field("remainder", Remainder | None),
        },
    ),
    "Remainder": Record(
        Remainder,
        {
            "gain": Field("gain", Float[AnyArray, "*batch"]),
            "axes": Field("axes", Float[AnyArray, "*batch r d"]),
        },
    ),
    "ModePartition": Record(
        ModePartition,
        {
            "normals": Field("normals", Float[AnyArray, "*batch planes d"]),
            "offsets": Field("offsets", Float[AnyArray, "*batch planes"]),
            "cell_codes": Field("cell_codes", Float[AnyArray, "*batch modes"]),
        },
    ),
    "TermWeights": Record(
        TermWeights,
        {
            name: Field(name, Float[AnyArray, "*batch"])
            for name in ("linear", "quadratic", "radial", "gaussian", "ranks", "modes")
        },
    ),
    "ScaledGaussian": Record(
        ScaledGaussian, _BANDWIDTH | {"moving": Field("moving", Bool[AnyArray, "... d"] | None)}
    ),
    "Gaussian": Record(Gaussian, _BANDWIDTH),
    "Energy": Record(Energy, _BANDWIDTH),
    "Sinc": Record(Sinc, _BANDWIDTH),
    "Matern": Record(Matern, _BANDWIDTH | {"smoothness": Field("smoothness", float)}),
    "Laplace": Record(Laplace, _BANDWIDTH | {"smoothness": Field("smoothness", float)}),
    "IMQ": Record(IMQ, _BANDWIDTH | {"exponent": Field("exponent", float)}),
    "BSpline": Record(BSpline, _BANDWIDTH | {"order": Field("order", int)}),
    "Sobolev": Record(Sobolev, _BANDWIDTH | {"smoothness": Field("smoothness", int)}),
    "Sum": Record(Sum, _PARTS),
    "Product": Record(Product, _PARTS),
    "Scaled": Record(Scaled, _PARTS | {"scale": Field("scale", Float[AnyArray, "*batch"])}),
    "Stein": Record(
        Stein,
        {
            "base": Field("base", Kernel),
            "unitless": Field("unitless", bool),
            "moving": Field("moving", Shaped[AnyArray, "..."] | list | tuple | None),
        },
    ),
}
