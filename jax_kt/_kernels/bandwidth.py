"""Kernels that see points only in units of a bandwidth."""

from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Shaped

from .._backend.metadata import HasSchema
from .._validation import DeferredChecks, require_positive
from .base import AbstractTiledKernel, convert_to_parameter

Bandwidth = ArrayLike | Sequence[float]

# Outliers are clipped to this many bandwidths, so that their squares stay finite.
_CLIP_BOUND = 1e16


class HasBandwidth(AbstractTiledKernel, HasSchema):
    bandwidth: Float[Array, "*d"]
    formula: ClassVar[str]
    """The method that defines the kernel for tiles as well as for two points."""

    def __init__(self, bandwidth: Bandwidth = 1.0):
        self.bandwidth = convert_to_parameter(bandwidth)
        self.names = None
        self.check_parameters(self.bandwidth.size)

    def __check_init__(self):
        owner = next(base for base in type(self).__mro__ if "__call__" in vars(base))
        if "compute_tile" not in vars(owner):
            raise TypeError(
                f"{type(self).__name__} overrides __call__, which its tiles bypass. "
                f"Override `{self.formula}` instead, or subclass Kernel."
            )

    @property
    def shift_invariant(self) -> bool:
        return True

    def check_parameters(self, dimension: int) -> DeferredChecks:
        if self.bandwidth.shape not in ((), (1,), (dimension,)):
            raise ValueError(
                f"bandwidth must be one number or one for each of the {dimension} "
                f"coordinates, but has shape {self.bandwidth.shape}."
            )
        return require_positive(self.bandwidth, "bandwidth")

    def scale_points(self, points: Shaped[Array, "n d"]) -> Float[Array, "n d"]:
        dtype = jnp.result_type(points.dtype, 1.0)
        bandwidth = self.bandwidth.astype(dtype).reshape(1, -1)
        return (points.astype(dtype) / bandwidth).clip(-_CLIP_BOUND, _CLIP_BOUND)

    def scale_difference(self, x: ArrayLike, y: ArrayLike) -> Float[Array, " d"]:
        # Host points subtract in their own precision; the factor makes integers float.
        return jnp.ravel(1.0 * x - 1.0 * y) / self.bandwidth
