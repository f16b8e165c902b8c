"""The weighted points that a method receives."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from .._backend.arrays import get_array_namespace, get_value_dtype, pad_rows, round_up_to_bucket
from .._backend.config import CPU, BackendConfig
from .._backend.xla_workarounds import make_indices
from .._kernels.base import Kernel
from .._linalg.gram_operator import GramOperator
from .._linalg.products import sum_kernel_columns


class Measure(eqx.Module):
    """The weighted points that a coreset should represent, and the kernel that judges it.

    `points` are centred if every kernel in use is shift-invariant. `weights` is None
    when all are equal; otherwise they need not sum to 1.
    """

    points: Shaped[Any, "n d"]
    weights: Float[Any, " n"] | None
    kernel: Kernel
    backend: BackendConfig = eqx.field(static=True, default=CPU)
    has_even_weights: bool = eqx.field(static=True, default=True)
    """Whether the weights are known to be about equal, except for padding of weight zero."""
    corrected_weights: Float[Any, " n"] | None = None
    """Signed weights to match instead, where `weights` only say what may be selected."""
    sample_shape: tuple[int, ...] = eqx.field(static=True, default=())

    def __len__(self) -> int:
        return len(self.points)

    def masses(self) -> Float[Array, " n"]:
        """The weights as an array, which is all ones if `weights` is None."""
        dtype = get_value_dtype(self.points)
        return jnp.ones(len(self), dtype) if self.weights is None else self.weights.astype(dtype)

    def embedding(self, at: Int[Array, " m"]) -> Float[Array, " m"]:
        """The target's mean kernel at some of the points."""
        weights = self.masses()
        all_indices = make_indices(len(self))
        return sum_kernel_columns(self.build_operator(), at, all_indices, weights / weights.sum())

    def select_points(self, indices: Int[Array, " m"], weights: Array | None = None) -> "Measure":
        """The points at `indices`, with new weights."""
        return Measure(self.points[indices], weights, self.kernel, self.backend, weights is None)

    def build_operator(self, kernel: Kernel | None = None) -> GramOperator:
        return GramOperator(self.kernel if kernel is None else kernel, self.points, self.backend)

    def pad_to_bucket(self) -> "Measure":
        """With points of weight zero up to a length that nearby n share, as they do a program."""
        length = round_up_to_bucket(len(self))

        def pad_weights(weights: Any) -> Any:
            return get_array_namespace(weights).pad(weights, (0, length - len(self)))

        weights = self.weights
        weights = np.ones(len(self), get_value_dtype(self.points)) if weights is None else weights
        return replace(
            self,
            points=pad_rows(self.points, length),
            weights=pad_weights(weights),
            corrected_weights=jax.tree.map(pad_weights, self.corrected_weights),
            sample_shape=(),
        )
