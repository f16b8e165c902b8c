"""Factorisations: their derivatives, and that none is batched on a CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jax_kt as kt
from jax_kt._backend.factorisation import compute_cholesky, solve_cholesky

X = reference.draw_normal(60, 2)


def test_solve_cholesky_has_the_derivatives_of_a_dense_solve():
    def make_loss(solve):
        def compute_loss(points):
            return jnp.sum(solve(points @ points.T + jnp.eye(5), points) ** 3)

        return compute_loss

    actual = make_loss(lambda matrix, values: solve_cholesky(compute_cholesky(matrix), values))
    expected = make_loss(jnp.linalg.solve)
    batch = jnp.asarray(X[:15].reshape(3, 5, 2))
    for differentiate in (jax.grad, jax.jacfwd):
        np.testing.assert_allclose(
            jax.jit(jax.vmap(differentiate(actual)))(batch),
            jax.jit(jax.vmap(differentiate(expected)))(batch),
            atol=1e-4,
        )


@pytest.mark.parametrize("xp", [np, jnp])
def test_compute_cholesky_returns_nan_for_indefinite_matrix(xp):
    assert np.isnan(compute_cholesky(xp.asarray([[1.0, 2.0], [2.0, 1.0]]))[-1, -1])


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("name", ["reweight", "fit_kernel"])
def test_vmap_batches_no_factorisation_on_cpu(name):
    coreset = kt.thin(jax.random.key(0), X, 7, kernel=kt.Gaussian(), method=kt.StandardThinning())
    functions = {
        "reweight": lambda x: kt.reweight(x, coreset).weights[0],
        "fit_kernel": lambda x: kt.fit_kernel(kt.Gaussian(), x[:7], X[:7, 0]).bandwidth[0],
    }
    text = jax.jit(jax.vmap(functions[name])).lower(np.stack([X, X, X])).as_text()
    shapes = re.findall(r"custom_call @lapack.*?: \(tensor<([\dx]+)xf", text)
    assert shapes
    assert all(shape.count("x") == 1 for shape in shapes)
