"""One module for each kind of container that is not a pytree of arrays. See `Reader`."""

import importlib
from collections.abc import Callable
from typing import Any, Protocol, cast

from ..layout import DrawLayout, RowSelection
from ..schema import Column, VariableSpec

WeightReplacer = Callable[[VariableSpec, Callable[[], Any]], Any]
"""Maps a variable, and a function that returns its taken values, to new values or None.

It returns the coreset's weights for a variable that held the sample's weights.
"""

# Classes are matched by library and name, so that only libraries already in use are imported.
_READER_MODULES = {
    ("arviz", "InferenceData"): "xarray",
    ("xarray", "DataTree"): "xarray",
    ("xarray", "Dataset"): "xarray",
    ("xarray", "DataArray"): "xarray",
    ("pyarrow", "Table"): "frames",
} | {
    (library, class_name): "frames"
    for library in ("pandas", "polars", "narwhals")
    for class_name in ("DataFrame", "LazyFrame", "Series")
}


class Reader(Protocol):
    """The two functions of a reader module.

    A reader whose rows have labels also has `get_row_labels`, which takes the arguments of
    `list_columns` and returns `RowLabels`.
    """

    def list_columns(self, container: Any, label: str, layout: DrawLayout, /) -> list[Column]:
        """Each variable of `container` with its values, the draw axes first."""
        ...

    def take_rows(
        self, container: Any, rows: RowSelection, replace_weights: WeightReplacer, /
    ) -> Any:
        """A container of the same type that holds only `rows`."""
        ...


def find_reader(node: Any) -> Reader | None:
    module_name = _find_module_name(node)
    if module_name is None:
        return None
    return cast(Reader, importlib.import_module(f".{module_name}", __package__))


def _find_module_name(node: Any) -> str | None:
    for base in type(node).__mro__:
        library = base.__module__.partition(".")[0]
        if module_name := _READER_MODULES.get((library, base.__name__)):
            return module_name
    has_fields = getattr(getattr(node, "dtype", None), "names", None)
    return "records" if has_fields else None
