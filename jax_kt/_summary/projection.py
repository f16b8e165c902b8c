"""Measure the part of an error that explicit features and landmarks span."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from .._backend.arrays import split_into_tiles
from .._linalg.gram_operator import GramOperator
from .._linalg.products import sum_kernel_columns
from .landmarks import Landmarks

# Explicit features span more than landmarks and cost less. They leave only a smooth term.
_SMOOTH_TERM_LANDMARK_COUNT = 64
# About this many intermediate values for each point are held while features are summed.
_FEATURE_TILE_WIDTH = 128


class ProjectedError(NamedTuple):
    """A function in the kernel's space, which is the projection of a signed measure."""

    landmarks: Landmarks
    landmark_values: Float[Array, " r"]
    coefficients: PyTree
    """Those of the kernel's explicit features, or None if it has none."""

    @staticmethod
    def make_zero(operator: GramOperator, landmark_indices: Int[Array, " m"]) -> "ProjectedError":
        features = operator.kernel.explicit_features
        coefficients = None
        if features is not None:
            coefficients = features.make_zero_coefficients(operator.dtype, len(operator))
            landmark_indices = landmark_indices[:_SMOOTH_TERM_LANDMARK_COUNT]
        landmarks = Landmarks.from_indices(_build_landmark_operator(operator), landmark_indices)
        values = jnp.zeros(len(landmark_indices), operator.dtype)
        return ProjectedError(landmarks, values, coefficients)

    def scale_values(self, factor: int) -> "ProjectedError":
        values = jax.tree.map(lambda leaf: factor * leaf, (self.landmark_values, self.coefficients))
        return ProjectedError(self.landmarks, *values)

    def add_points(
        self, operator: GramOperator, indices: Int[Array, " n"], weights: Float[Array, " n"]
    ) -> "ProjectedError":
        """This function plus the projection of the sum of weights[i] k(x[indices[i]], .)."""
        values = self.landmark_values + sum_kernel_columns(
            _build_landmark_operator(operator), self.landmarks.indices, indices, weights
        )
        features = operator.kernel.explicit_features
        if features is None:
            return self._replace(landmark_values=values)

        def add_tile(coefficients: PyTree, tile: tuple[Array, Array]) -> tuple[PyTree, None]:
            tile_indices, tile_weights = tile
            combine = partial(features.combine_features, operator.gather_rows(tile_indices))
            # The transpose of combining features is summing each of them over the points.
            (sums,) = jax.linear_transpose(combine, coefficients)(tile_weights)
            return jax.tree.map(jnp.add, coefficients, sums), None

        tile_length = operator.backend.tile_area // _FEATURE_TILE_WIDTH
        tiles = split_into_tiles(indices, tile_length), split_into_tiles(weights, tile_length)
        coefficients, _ = lax.scan(add_tile, self.coefficients, tiles)
        return ProjectedError(self.landmarks, values, coefficients)

    def evaluate_at(self, operator: GramOperator, indices: Int[Array, " m"]) -> Float[Array, " m"]:
        values = sum_kernel_columns(
            _build_landmark_operator(operator),
            indices,
            self.landmarks.indices,
            self.landmarks.fit_weights(self.landmark_values),
        )
        features = operator.kernel.explicit_features
        if features is None:
            return values
        return values + features.combine_features(operator.gather_rows(indices), self.coefficients)


def _build_landmark_operator(operator: GramOperator) -> GramOperator:
    """The operator for the term of the kernel that is left to landmarks."""
    features = operator.kernel.explicit_features
    if features is None:
        return operator
    kernel, points = features.get_smooth_term(operator.features)
    return GramOperator(kernel, points, operator.backend)
