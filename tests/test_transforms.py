"""jit, vmap, grad, x64, and lowering for accelerators."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jax_kt as kt

KEY = jax.random.key(0)
X = reference.draw_normal(700, 2).astype(np.float32)


@pytest.mark.usefixtures("on_cpu")
def test_compiled_batch_gives_same_indices_as_separate_calls():
    expected = [kt.thin(key, X, 20, kernel=kt.Gaussian()) for key in (KEY, jax.random.key(1))]
    assert not np.array_equal(expected[0].indices, expected[1].indices)

    @jax.jit
    @chex.assert_max_traces(1)
    def thin_batch(keys, x):
        return jax.vmap(lambda key: kt.thin(key, x, 20, kernel=kt.Gaussian()))(keys)

    raw_keys = jnp.stack([jax.random.PRNGKey(0), jax.random.PRNGKey(1)])
    for order in ([0, 1], [1, 0]):
        result = thin_batch(raw_keys[np.array(order)], X)
        np.testing.assert_array_equal(result.indices, [expected[i].indices for i in order])


@pytest.mark.slow
def test_grad_and_vmap_reach_bandwidth_in_kernel_closure():
    def compute_loss(bandwidth):
        def compute_kernel(x, y):
            return jnp.exp(-0.5 * jnp.sum((x - y) ** 2) / bandwidth**2)

        coreset = kt.thin(KEY, bandwidth / bandwidth * X, 20, kernel=compute_kernel)
        return kt.mmd(X, coreset.take(X), compute_kernel), coreset.indices

    bandwidths = np.array([0.5, 1.0])
    gradients, selected = jax.vmap(jax.grad(compute_loss, has_aux=True))(bandwidths)
    for bandwidth, gradient, indices in zip(bandwidths, gradients, selected, strict=True):
        above, below = (reference.compute_mmd(X, X[indices], bandwidth + h) for h in (1e-4, -1e-4))
        assert gradient == pytest.approx((above - below) / 2e-4, rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [kt.Auto("fast"), kt.CompressPP(g=1)], ids=["Auto", "CompressPP"]
)
def test_thin_and_mmd_support_x64(method):
    x = reference.draw_normal(1500, 2)
    with jax.enable_x64(True):
        coreset = kt.thin(KEY, x, 20, kernel=kt.Gaussian(2.0), method=method)
        error = float(kt.mmd(x, coreset.take(x), coreset.kernel))
        assert coreset.weights.dtype == np.float64
        float32_coreset = jax.eval_shape(
            lambda x: kt.thin(KEY, x, 20, method=method), x.astype(np.float32)
        )
        assert float32_coreset.indices.shape == (20,)
    assert error == pytest.approx(reference.compute_mmd(x, coreset.take(x), 2.0), rel=1e-8)
    assert error < reference.compute_random_mmd(x, 20, 2.0) / 3


@pytest.mark.parametrize("d", [10, 50])
def test_default_method_exports_for_accelerators(d):
    function = jax.jit(lambda key, x: kt.thin(key, x, 1024, throw=False).indices)
    points = jax.ShapeDtypeStruct((4**10, d), np.float32)
    for platform in ("cuda", "tpu"):
        text = jax.export.export(function, platforms=[platform])(KEY, points).mlir_module()
        assert "callback" not in text
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products and all("HIGHEST, HIGHEST" in product for product in products)


def count_factorisation_batch_axes(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
    return set(re.findall(r'@lapack_.*num_batch_dims = "(\d+)"', text))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (20, lambda x: {"scores": -x, "focus": x[:, 0] ** 2}),
        (5000, lambda x: {}),
        (20, lambda x: {"method": kt.Recombination()}),
        (20, lambda x: {"method": kt.RPCholesky()}),
    ],
    ids=["scores and focus", "in parts", "Recombination", "RPCholesky"],
)
def test_vmap_of_thin_has_no_batched_factorisation_on_cpu(size, options):
    # A batched LAPACK call can deadlock XLA's thread pool.
    assert count_factorisation_batch_axes(jnp.linalg.cholesky, np.ones((2, 3, 3))) == {"1"}
    thin = jax.vmap(lambda x: kt.thin(KEY, x, size, **options(x)).weights)
    assert count_factorisation_batch_axes(thin, jax.ShapeDtypeStruct((2, 40_000, 2), "f")) == {"0"}


def test_progress_is_shown_only_on_request(capfd):
    quiet = kt.thin(KEY, X, 20)
    assert capfd.readouterr() == ("", "")
    with_progress = kt.thin(KEY, X, 20, progress=True)
    assert "refining" in capfd.readouterr().err
    np.testing.assert_array_equal(quiet.indices, with_progress.indices)
