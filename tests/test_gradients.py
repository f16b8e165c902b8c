"""Derivatives against finite differences, and the fit of bandwidths."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference

import jax_kt as kt

X = reference.draw_normal(700, 2)
BANDWIDTH = np.array([0.7, 1.2])
CORESET = kt.Coreset(np.arange(25), np.full(25, 1 / 25), kt.Gaussian(), len(X))
STEP = 1e-6


def compute_mmd(bandwidth, x, weights):
    kernel = bandwidth[0] * kt.Laplace(bandwidth)
    return kt.mmd(x, x[:9], kernel, x_weights=weights, y_weights=weights[:9])


def compute_ksd(bandwidth, x, weights):
    return kt.ksd(x, -x, kt.IMQ(bandwidth), weights=weights)


def compute_reweighted_mean(bandwidth, x, weights):
    coreset = kt.reweight(x, CORESET, kernel=kt.Gaussian(bandwidth), weights=weights)
    return coreset.weights @ X[:25, 0] ** 3


@pytest.mark.slow
@pytest.mark.parametrize("function", [compute_mmd, compute_ksd, compute_reweighted_mean])
def test_forward_and_reverse_derivatives_match_finite_differences(function):
    arguments = BANDWIDTH, X, np.exp(X[:, 0] / 2)
    generator = np.random.default_rng(0)
    compute_jvp = jax.jit(lambda primals, tangents: jax.jvp(function, primals, tangents))

    def evaluate_along(tangents, step):
        """The value and the directional derivative at `arguments` + `step` * `tangents`."""
        primals = jax.tree.map(lambda primal, tangent: primal + step * tangent, arguments, tangents)
        return np.array(compute_jvp(primals, tangents))

    with jax.enable_x64(True):
        gradients = jax.jit(jax.grad(function, (0, 1, 2)))(*arguments)
        for varied_index, gradient in enumerate(gradients):
            tangents = tuple(
                (index == varied_index) * generator.normal(size=argument.shape)
                for index, argument in enumerate(arguments)
            )
            derivative = evaluate_along(tangents, 0.0)[1]
            difference = evaluate_along(tangents, STEP)[0] - evaluate_along(tangents, -STEP)[0]
            assert derivative == pytest.approx(difference / (2 * STEP), rel=1e-3)
            assert derivative == pytest.approx(np.vdot(gradient, tangents[varied_index]), rel=1e-6)


@pytest.mark.slow
def test_thin_then_reweight_matches_finite_differences_in_both_modes():
    def compute_mean(coreset):
        return kt.reweight(X, coreset).weights @ coreset.take(np.cos(2 * X[:, 0]))

    def thin_and_compute_mean(log_bandwidth):
        kernel = kt.Gaussian(jnp.exp(log_bandwidth))
        coreset = kt.thin(jax.random.key(0), X, 16, kernel=kernel, method=kt.Auto("fast"))
        return compute_mean(coreset), coreset

    # In one program, the two modes share the compiled selection.
    @jax.jit
    def differentiate_in_both_modes(log_bandwidth):
        reverse, coreset = jax.grad(thin_and_compute_mean, has_aux=True)(log_bandwidth)
        forward, _ = jax.jacfwd(thin_and_compute_mean, has_aux=True)(log_bandwidth)
        return reverse, forward, coreset

    with jax.enable_x64(True):
        start = np.log(BANDWIDTH)
        reverse, forward, coreset = differentiate_in_both_modes(start)

        def evaluate_at(log_bandwidth):
            # A finite step could change the indices, which the derivative holds constant.
            kernel = kt.Gaussian(np.exp(log_bandwidth))
            return float(compute_mean(dataclasses.replace(coreset, kernel=kernel)))

        expected = [
            (evaluate_at(start + step) - evaluate_at(start - step)) / (2 * STEP)
            for step in STEP * np.eye(2)
        ]
    np.testing.assert_allclose(reverse, expected, rtol=1e-3)
    np.testing.assert_allclose(forward, expected, rtol=1e-3)


def test_mmd_gradient_is_invariant_to_scale_of_weights():
    @jax.jit
    @jax.grad
    def compute_gradient(log_weights):
        return kt.mmd(X, X[:9], kt.Gaussian(), x_weights=jnp.exp(log_weights))

    np.testing.assert_allclose(compute_gradient(X[:, 0] - 60), compute_gradient(X[:, 0]), atol=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpu")
def test_mmd_backward_pass_is_tiled():
    x = jax.ShapeDtypeStruct((10**5, 10), np.float32)
    y = jax.ShapeDtypeStruct((10**3, 10), np.float32)
    program = jax.jit(jax.grad(kt.mmd, (0, 1, 2))).lower(x, y, kt.Gaussian()).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2e8


@pytest.mark.slow
@pytest.mark.parametrize("optimiser", [None, optax.lbfgs()], ids=["default", "lbfgs"])
def test_fit_kernel_finds_relevant_coordinates(optimiser):
    x = reference.draw_normal(80, 5) * [1, 1, 100, 1, 1]
    values = {"f": 1e6 + np.sin(x[:, 0]) * np.cos(x[:, 2] / 100), "constant": np.ones(80)}
    kernel = kt.fit_kernel(kt.Gaussian(0.01), x, values, optimiser=optimiser)
    relative_bandwidths = np.asarray(kernel.bandwidth) / x.std(axis=0)
    assert relative_bandwidths[[1, 3, 4]].min() > 10 * relative_bandwidths[[0, 2]].max()
