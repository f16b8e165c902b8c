"""What a kernel is, and how kernels are made from functions and from each other."""

import abc
import math
import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree, Shaped

from .._validation import DeferredChecks, check_integer, check_number, is_traced, require_positive

T = TypeVar("T")
Rows = PyTree[Array]
"""A kernel's features of some points. Each leaf has shape (points, features)."""
Columns = PyTree[Array]
"""The same with every leaf transposed."""
Exactness = bool | Bool[Array, ""]
"""Whether a tile must avoid shortcuts that round, such as distances from a matrix product."""


class Kernel(eqx.Module):
    """A positive-definite function of two points. Subclasses need only `__call__`.

    Kernels add, multiply and scale.
    """

    @abc.abstractmethod
    def __call__(self, x: Shaped[Array, " d"], y: Shaped[Array, " d"]) -> Float[Array, ""]:
        """Evaluate the kernel on two points."""

    @property
    def shift_invariant(self) -> bool:
        """Whether the value depends on x - y alone."""
        return False

    def __add__(self, other: "KernelLike") -> "Kernel":
        return Sum((self, convert_to_kernel(other)))

    def __radd__(self, other: "KernelLike | int") -> "Kernel":
        # The built-in `sum` starts from 0.
        return self if isinstance(other, int) and other == 0 else convert_to_kernel(other) + self

    def __mul__(self, other: "KernelLike | ArrayLike") -> "Kernel":
        return Product((self, convert_to_kernel(other))) if callable(other) else Scaled(self, other)

    __rmul__ = __mul__
    # Makes NumPy's numbers hand `*` over to the kernel.
    __array_ufunc__ = None

    def __truediv__(self, scale: ArrayLike) -> "Kernel":
        return self * (1 / convert_to_parameter(scale))

    def power(self, alpha: float, dimension: int) -> "Kernel":
        """The split kernel of power KT: its Fourier transform is this one's to the `alpha`.

        It is given up to a constant factor, for points with `dimension` coordinates.
        """
        if not 0.5 <= check_number(alpha, "alpha", -np.inf, np.inf) <= 1:
            raise ValueError(f"alpha must lie in [0.5, 1], got {alpha}.")
        dimension = check_integer(dimension, "dimension", 1)
        return self if alpha == 1 else self._build_power(float(alpha), dimension)

    def root(self, dimension: int) -> "Kernel":
        """The split kernel of root KT, which is the power 1/2."""
        return self.power(0.5, dimension)

    def plus(self, alpha: float, dimension: int) -> "Kernel":
        """The split kernel of KT+: this kernel and its power, each scaled to a peak of 1."""
        power = self.power(alpha, dimension)
        origin = jnp.zeros(dimension)
        return self / self(origin, origin) + power / power(origin, origin)

    def _build_power(self, alpha: float, dimension: int) -> "Kernel":
        raise self._make_power_error(alpha, dimension, "alpha = 1, which is target KT")

    def _make_power_error(self, alpha: float, dimension: int, valid_range: str) -> ValueError:
        return ValueError(
            f"This {type(self).__name__} has no power kernel for alpha = {alpha:g} in "
            f"{dimension} dimensions. It needs {valid_range}."
        )


class AbstractTiledKernel(Kernel):
    """A kernel as the rest of the package uses it: in tiles, and with declared capabilities.

    The defaults suit any kernel. `convert_to_tiled_kernel` gives them to a user's.
    """

    def check_parameters(self, dimension: int) -> DeferredChecks:
        """Reject parameters that are invalid for points with `dimension` coordinates."""
        return []

    def compute_features(self, points: Shaped[Any, "n d"]) -> Rows:
        """Precompute, once for each point, whatever `compute_tile` needs."""
        return points

    def compute_tile(self, rows: Rows, columns: Columns, exact: Exactness) -> Float[Array, "r c"]:
        """One tile of the Gram matrix."""
        return jax.vmap(jax.vmap(self.evaluate_scalar, (None, 1)), (0, None))(rows, columns)

    def compute_diagonal(self, rows: Rows) -> Float[Array, " n"]:
        """k(x, x) for each point."""
        return jax.vmap(self.evaluate_scalar)(rows, rows)

    def compute_pair_values(self, first: Rows, second: Rows) -> Float[Any, " n"]:
        """k(x, y) for each point x of `first` and the point y at the same index of `second`."""

        def compute_value(x: Rows, y: Rows) -> Array:
            rows, columns = jax.tree.map(lambda leaf: leaf[None], (x, y))
            return self.compute_tile(rows, transpose_features(columns), True)[0, 0]

        return jax.vmap(compute_value)(first, second)

    def evaluate_scalar(self, x: Array, y: Array) -> Float[Array, ""]:
        """The value, checked to be one number."""
        value = jnp.asarray(self(x, y))
        if value.size != 1:
            raise ValueError(f"kernel must return one number, but returned shape {value.shape}.")
        return value.reshape(())

    @property
    def is_differentiable(self) -> bool:
        """Whether the kernel has a derivative in each argument, as `Stein` needs."""
        return True

    @property
    def is_translatable(self) -> bool:
        """Whether `translate_origin` preserves every value when the points are shifted."""
        return self.shift_invariant

    @property
    def supports_centring(self) -> bool:
        """Whether it at least preserves every MMD and KSD."""
        return self.is_translatable

    def translate_origin(self, offset: Shaped[Any, " d"]) -> "AbstractTiledKernel":
        """This kernel for points to which `offset` has been added."""
        return self

    @property
    def loops_over_coordinates(self) -> bool:
        """Whether a tile reads each row of `columns` separately, with no matrix product."""
        return False

    @property
    def has_costly_features(self) -> bool:
        """Whether XLA must be kept from computing the features again wherever they are read."""
        return False

    @property
    def supports_numpy(self) -> bool:
        """Whether features and `compute_pair_values` run in NumPy if all the arrays are NumPy's."""
        return False

    def has_fused_tile(self, dimension: int) -> bool:
        """Whether a tile of any size needs no memory besides its own."""
        return False

    @property
    def explicit_features(self) -> "ExplicitFeatures | None":
        """The part of the kernel that has finitely many known features, if there is one."""
        return None

    @property
    def fitted_gaussian(self) -> Any:
        """If the kernel was fitted to a sample, the `ScaledGaussian` with that sample's scales."""
        return None

    def get_linear_features(self, rows: Rows) -> Float[Array, "n k"] | None:
        """If one term of the kernel is a dot product of linear functions, those functions."""
        return None

    def estimate_tile_error(self, rows: Rows) -> Float[Array, ""] | float:
        """The typical rounding error in a tile of these points that is not `exact`."""
        return 0.0

    def build_quadrature_kernel(self, size: int) -> "AbstractTiledKernel":
        """The kernel under which `reweight` weights `size` points, if it is given no other."""
        return self

    def subtract_constant(self) -> "AbstractTiledKernel":
        """The kernel less any constant that makes its values at nearby points more precise."""
        return self

    def get_smooth_scale(self, dimension: int) -> Float[Array, "*d"] | None:
        """A step in each coordinate that moves the value by up to about 1; None at a cusp."""
        return None


class ExplicitFeatures(abc.ABC):
    """Orthonormal features that span part of a kernel's space. An error in them is exact."""

    @abc.abstractmethod
    def make_zero_coefficients(self, dtype: jnp.dtype, point_count: int) -> PyTree:
        """One zero for each of as many features as are worth summing over so many points."""

    @abc.abstractmethod
    def combine_features(self, rows: Rows, coefficients: PyTree) -> Float[Array, " n"]:
        """The sum of each feature times its coefficient, at each point."""

    @abc.abstractmethod
    def get_smooth_term(self, rows: Rows) -> tuple[Kernel, Float[Array, "n k"]]:
        """A Gaussian term that the features do not span, and the points that it acts on."""


class FunctionKernel(AbstractTiledKernel):
    function: Callable[..., Any]

    def __call__(self, x: Shaped[Array, " d"], y: Shaped[Array, " d"]) -> Shaped[Array, "..."]:
        return jnp.asarray(self.function(x, y))

    @property
    def shift_invariant(self) -> bool:
        return isinstance(self.function, Kernel) and self.function.shift_invariant

    def translate_origin(self, offset: Shaped[Any, " d"]) -> AbstractTiledKernel:
        return FunctionKernel(translate_kernels(self.function, offset))


class Compound(AbstractTiledKernel):
    parts: tuple[Kernel, ...]

    @abc.abstractmethod
    def combine_values(self, values: Iterable[Array]) -> Array: ...

    @property
    def tiled_parts(self) -> list[AbstractTiledKernel]:
        return [convert_to_tiled_kernel(part) for part in self.parts]

    def __call__(self, x: Array, y: Array) -> Float[Array, ""]:
        return self.combine_values(part(x, y) for part in self.parts)

    def check_parameters(self, dimension: int) -> DeferredChecks:
        return [check for part in self.tiled_parts for check in part.check_parameters(dimension)]

    def compute_features(self, points: Array) -> Rows:
        return tuple(part.compute_features(points) for part in self.tiled_parts)

    def compute_tile(self, rows: Rows, columns: Columns, exact: Exactness) -> Float[Array, "r c"]:
        return self.combine_values(
            part.compute_tile(rows[index], columns[index], exact)
            for index, part in enumerate(self.tiled_parts)
        )

    def compute_diagonal(self, rows: Rows) -> Float[Array, " n"]:
        return self.combine_values(
            part.compute_diagonal(rows[index]) for index, part in enumerate(self.tiled_parts)
        )

    @property
    def shift_invariant(self) -> bool:
        return all(part.shift_invariant for part in self.parts)

    @property
    def is_differentiable(self) -> bool:
        return all(part.is_differentiable for part in self.tiled_parts)

    @property
    def is_translatable(self) -> bool:
        return all(part.is_translatable for part in self.tiled_parts)

    @property
    def loops_over_coordinates(self) -> bool:
        return any(part.loops_over_coordinates for part in self.tiled_parts)

    @property
    def has_costly_features(self) -> bool:
        return any(part.has_costly_features for part in self.tiled_parts)

    def translate_origin(self, offset: Shaped[Any, " d"]) -> AbstractTiledKernel:
        return eqx.tree_at(lambda kernel: kernel.parts, self, translate_kernels(self.parts, offset))

    def estimate_tile_error(self, rows: Rows) -> Float[Array, ""] | float:
        errors = [part.estimate_tile_error(rows[i]) for i, part in enumerate(self.tiled_parts)]
        return reduce(jnp.maximum, errors)

    def get_smooth_scale(self, dimension: int) -> Float[Array, "*d"] | None:
        scales = [part.get_smooth_scale(dimension) for part in self.tiled_parts]
        smooth_scales = [scale for scale in scales if scale is not None]
        return reduce(jnp.minimum, smooth_scales) if len(smooth_scales) == len(scales) else None


class LinearCombination(Compound):
    """Its squared MMD is the same combination of those of its parts."""

    @property
    def supports_centring(self) -> bool:
        return all(part.supports_centring for part in self.tiled_parts)

    def subtract_constant(self) -> AbstractTiledKernel:
        parts = tuple(part.subtract_constant() for part in self.tiled_parts)
        return eqx.tree_at(lambda kernel: kernel.parts, self, parts)


class Sum(LinearCombination):
    def combine_values(self, values: Iterable[Array]) -> Array:
        return reduce(operator.add, values)


class Product(Compound):
    def combine_values(self, values: Iterable[Array]) -> Array:
        return jnp.asarray(math.prod(values))


class Scaled(LinearCombination):
    scale: Float[Array, ""]

    def __init__(self, kernel: Kernel, scale: ArrayLike):
        self.parts = (kernel,)
        self.scale = convert_to_parameter(scale)
        if self.scale.ndim:
            raise ValueError(f"A kernel's scale is one number, but has shape {self.scale.shape}.")
        require_positive(self.scale, "A kernel's scale")

    def combine_values(self, values: Iterable[Array]) -> Array:
        (value,) = values
        return self.scale.astype(jnp.result_type(1.0 * value)) * value

    def check_parameters(self, dimension: int) -> DeferredChecks:
        scale_checks = require_positive(self.scale, "A kernel's scale")
        return super().check_parameters(dimension) + scale_checks

    def _build_power(self, alpha: float, dimension: int) -> Kernel:
        return self.parts[0].power(alpha, dimension)


KernelLike = Kernel | Callable[[Array, Array], ArrayLike]


def convert_to_kernel(kernel: Any) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            "kernel must be a Kernel instance, such as Gaussian(1.0), or a function "
            f"of two points, got {kernel!r}."
        )
    # As a Partial, a bare function is no leaf, so results can pass through `jit` and `scan`.
    is_leaf = jax.tree_util.all_leaves([kernel])
    return FunctionKernel(jax.tree_util.Partial(kernel) if is_leaf else kernel)


def convert_to_tiled_kernel(kernel: Kernel) -> AbstractTiledKernel:
    return kernel if isinstance(kernel, AbstractTiledKernel) else FunctionKernel(kernel)


def translate_kernels(tree: PyTree, offset: Shaped[Any, " d"]) -> PyTree:
    """The kernels in a pytree, for points to which `offset` has been added."""

    def is_tiled(node: Any) -> bool:
        return isinstance(node, AbstractTiledKernel)

    def translate_node(node: Any) -> Any:
        return node.translate_origin(offset) if is_tiled(node) else node

    return jax.tree.map(translate_node, tree, is_leaf=is_tiled)


def transpose_features(features: Rows) -> Columns:
    return jax.tree.map(lambda leaf: leaf.mT, features)


def find_instances(tree: PyTree, kind: type[T]) -> list[T]:
    """The outermost kernels or methods of one `kind` within a kernel or method."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def convert_to_parameter(value: Any) -> Float[Array, "..."]:
    """A float array of one type however `value` was written, so that no value recompiles."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    if is_traced(value):
        return jnp.asarray(value, dtype)
    if isinstance(value, jax.Array) and value.dtype == dtype and not value.weak_type:
        return value
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.asarray(value, dtype))
