"""An import hook that checks the package's shape annotations on every call.

It checks shapes alone, as NumPy's arrays and JAX's stand in for each other throughout the package.
jaxtyping's own hook wraps every function and repeats every check, which slows the tests.
"""

import ast
import dataclasses
import functools
import inspect
import sys
import types
import typing
from importlib.machinery import PathFinder, SourceFileLoader

import jaxtyping

_DECORATOR_NAME = "_check_shapes"


def install_import_hook(package_name):
    sys.meta_path.insert(0, _CheckingFinder(package_name))


def check_shapes(function):
    """`function`, with checks if it has shape annotations. For a dataclass, checks its fields."""
    if isinstance(function, type):
        if dataclasses.is_dataclass(function):
            function.__init__ = check_shapes(function.__init__)
        return function
    annotations = {
        name: annotation
        for name, annotation in function.__annotations__.items()
        # A misplaced key must reach the package's own error.
        if name != "key" and _contains_array(annotation)
    }
    if not annotations:
        return function
    positional_names = [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]

    @functools.cache
    def require_shapes(*shapes):
        # Within the context, each axis name has one length.
        with jaxtyping.jaxtyped("context"):
            for (name, annotation), shape in zip(annotations.items(), shapes, strict=True):
                if not _has_shape(shape, annotation):
                    raise TypeError(
                        f"In {function.__qualname__}, {name} does not match {annotation}. "
                        f"The shapes are {dict(zip(annotations, shapes, strict=True))}."
                    )

    @functools.wraps(function)
    def call_checked(*arguments, **keywords):
        if jaxtyping.config.jaxtyping_disable:
            return function(*arguments, **keywords)
        values = dict(zip(positional_names, arguments, strict=False), **keywords)
        shapes = {name: _get_shape(values.get(name)) for name in annotations}
        require_shapes(*shapes.values())
        result = function(*arguments, **keywords)
        if "return" in shapes:
            shapes["return"] = _get_shape(result)
            require_shapes(*shapes.values())
        return result

    return call_checked


@dataclasses.dataclass(frozen=True)
class _ArrayShape:
    """A hashable substitute for an array."""

    shape: tuple
    dtype: typing.ClassVar[str] = "float32"


def _get_shape(value):
    """An `_ArrayShape`, a tuple of shapes, or None for a value that matches every annotation."""
    if isinstance(value, tuple):
        return tuple(map(_get_shape, value))
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return _ArrayShape(tuple(value.shape))
    return None


def _is_array(annotation):
    return isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray)


def _contains_array(annotation):
    return _is_array(annotation) or any(map(_contains_array, typing.get_args(annotation)))


def _has_shape(shape, annotation):
    origin = typing.get_origin(annotation)
    parts = typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_has_shape(shape, part) for part in parts if part is not types.NoneType)
    if origin is tuple and isinstance(shape, tuple) and ... not in parts:
        return len(shape) == len(parts) and all(map(_has_shape, shape, parts))
    if _is_array(annotation) and isinstance(shape, _ArrayShape):
        return isinstance(shape, jaxtyping.Shaped[typing.Any, annotation.dim_str])
    return True


class _CheckingLoader(SourceFileLoader):
    """Decorates every function and class of a module with `check_shapes`."""

    def get_code(self, fullname):
        # This bypasses the bytecode cache, which holds the module without checks.
        tree = ast.parse(self.get_data(self.path), self.path)
        definitions = [
            node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)
        ]
        for node in definitions:
            decorator = ast.copy_location(ast.Name(_DECORATOR_NAME, ast.Load()), node)
            # A function is checked before its other decorators, and a class after `dataclass`.
            index = 0 if isinstance(node, ast.ClassDef) else len(node.decorator_list)
            node.decorator_list.insert(index, decorator)
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module):
        setattr(module, _DECORATOR_NAME, check_shapes)
        super().exec_module(module)


@dataclasses.dataclass
class _CheckingFinder:
    package_name: str

    def find_spec(self, fullname, path, target=None):
        if fullname.partition(".")[0] != self.package_name:
            return None
        spec = PathFinder.find_spec(fullname, path, target)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _CheckingLoader(fullname, spec.origin)
        return spec
