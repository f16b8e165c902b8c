"""Projection onto the span of k(x, .) for a few points x."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._backend.arrays import matmul
from .._backend.factorisation import compute_cholesky, solve_cholesky, solve_lower_triangular
from .._backend.floats import get_safe_denominator
from .._linalg.gram_operator import GramOperator

# In units of k(x, x) times the number of landmarks: just enough for a Cholesky factor to exist.
_RIDGES = {"float32": 2e-6, "float64": 1e-13}


class Landmarks(NamedTuple):
    """Removing an error's projection never makes the error larger, and removes nearly all
    of it when the kernel is smooth.
    """

    indices: Int[Array, " r"]
    factor: Float[Array, "r r"]
    """The Cholesky factor of their Gram matrix."""

    @staticmethod
    def from_indices(operator: GramOperator, indices: Int[Array, " r"]) -> "Landmarks":
        gram = operator.compute_submatrix(indices)
        diagonal = get_safe_denominator(jnp.diagonal(gram))
        ridge = jnp.diag(_RIDGES[gram.dtype.name] * len(indices) * diagonal)
        return Landmarks(indices, compute_cholesky(gram + ridge))

    def compute_coordinates(self, values: Float[Array, "r n"]) -> Float[Array, "r n"]:
        """The projections, in an orthonormal basis, of functions with these values here."""
        identity = jnp.eye(len(self.factor), dtype=self.factor.dtype)
        basis = solve_lower_triangular(self.factor, identity)
        return matmul(jnp.nan_to_num(basis, posinf=0, neginf=0), values)

    def fit_weights(self, values: Float[Array, " r"]) -> Float[Array, " r"]:
        """Weights on the landmarks whose embedding takes these values there."""
        # A kernel that is only conditionally positive definite has no factor, and no fit.
        return jnp.nan_to_num(solve_cholesky(self.factor, values), posinf=0, neginf=0)
