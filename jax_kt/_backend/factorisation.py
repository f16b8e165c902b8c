"""Matrix factorisations for NumPy and JAX arrays. No other module calls LAPACK through JAX.

On a CPU, jaxlib 0.10 spreads a batch of factorisations over its thread pool and waits for them.
If every thread does so, as under `vmap` on sharded input, the process deadlocks. These functions
therefore loop over a batch on a CPU. Such a loop has no reverse-mode derivative of its own, so
each function supplies one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax
from jaxtyping import Array, Float

from .arrays import AnyArray, get_array_namespace


def compute_cholesky(matrix: Float[AnyArray, "n n"]) -> Float[Any, "n n"]:
    """The lower factor of a symmetric `matrix`, or NaN if that is not positive definite."""
    if get_array_namespace(matrix) is jnp:
        return _compute_jax_cholesky(matrix)
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def solve_lower_triangular(
    factor: Float[AnyArray, "n n"], values: Float[AnyArray, "n *k"], *, transpose: bool = False
) -> Float[Any, "n *k"]:
    """Solve `factor` @ x = `values`, or with `transpose`, `factor`.T @ x = `values`."""
    if get_array_namespace(factor, values) is np:
        return scipy.linalg.solve_triangular(
            factor, values, trans=int(transpose), lower=True, check_finite=False
        )

    def solve_system(is_transposed: bool, _: Any, right_side: Array) -> Array:
        solve = partial(jax.scipy.linalg.solve_triangular, trans=int(is_transposed), lower=True)
        return _call_unbatched_on_cpu(solve, factor, right_side)

    return lax.custom_linear_solve(
        partial(jnp.matmul, factor.T if transpose else factor, precision="highest"),
        values,
        solve=partial(solve_system, transpose),
        transpose_solve=partial(solve_system, not transpose),
    )


def solve_cholesky(
    factor: Float[AnyArray, "n n"], values: Float[AnyArray, "n *k"]
) -> Float[Any, "n *k"]:
    """Solve matrix @ x = `values`, given the lower Cholesky `factor` of the matrix."""
    return solve_lower_triangular(factor, solve_lower_triangular(factor, values), transpose=True)


def compute_eigh(
    matrix: Float[AnyArray, "n n"],
) -> tuple[Float[AnyArray, " n"], Float[AnyArray, "n n"]]:
    """Ascending eigenvalues, and eigenvectors in columns. They are constant under `grad`."""
    if get_array_namespace(matrix) is np:
        return np.linalg.eigh(matrix)
    return _call_unbatched_on_cpu(jnp.linalg.eigh, lax.stop_gradient(matrix))


def compute_orthogonal_basis(
    matrix: Float[AnyArray, "n r"], *, mode: Literal["reduced", "complete"]
) -> Float[Any, "n k"]:
    """Q of the QR factorisation. It is constant under `grad`."""
    if get_array_namespace(matrix) is np:
        return np.linalg.qr(matrix, mode=mode)[0]
    return _call_unbatched_on_cpu(partial(jnp.linalg.qr, mode=mode), lax.stop_gradient(matrix))[0]


def _call_unbatched_on_cpu(function: Callable[..., Any], *operands: AnyArray) -> Any:
    sequential = jax.custom_batching.sequential_vmap(lambda *arrays: function(*arrays))
    return lax.platform_dependent(*operands, cpu=sequential, default=function)


@jax.custom_jvp
def _compute_jax_cholesky(matrix: Float[AnyArray, "n n"]) -> Float[Array, "n n"]:
    return _call_unbatched_on_cpu(partial(jnp.linalg.cholesky, symmetrize_input=False), matrix)


@_compute_jax_cholesky.defjvp
def _differentiate_cholesky(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """dL = L P, where P is the lower triangle of inv(L) dA inv(L).T with its diagonal halved."""
    factor = _compute_jax_cholesky(primals[0])
    whitened = solve_lower_triangular(factor, solve_lower_triangular(factor, tangents[0]).T)
    mask = jnp.tri(len(factor), dtype=factor.dtype) - jnp.eye(len(factor), dtype=factor.dtype) / 2
    return factor, jnp.matmul(factor, mask * whitened, precision="highest")
