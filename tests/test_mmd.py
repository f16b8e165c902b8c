import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jax_kt as kt
from jax_kt._backend.config import ACCELERATOR, BackendConfig
from jax_kt._discrepancy import _compute_mmds

X = reference.draw_normal(3000, 3)
compute_mmds = jax.jit(_compute_mmds, static_argnums=(0, 6))


def draw_close_pair(case, seed):
    """Two samples and a bandwidth whose MMD is near 1e-4."""
    x = reference.draw_normal(3000, 3, seed)
    if case == "wide":
        return x, x[:40], 2000.0
    if case == "discrete":
        x = np.sign(x[:40])
        return np.tile(x, (75, 1)), x + 3e-4, 2.0
    jitter = 1e-4 * x
    if case == "modes":
        x[::2] += 6
    if case == "far modes":
        x[::2, 0] += 100
    return np.tile(x[:40], (75, 1)) + jitter, x[:40] + 3e-4, 2.0


@pytest.mark.parametrize(
    "backend",
    [BackendConfig(tile_size=37), BackendConfig(), ACCELERATOR],
    ids=lambda backend: str(backend.tile_size),
)
@pytest.mark.parametrize("case", ["plain", "wide", "discrete", "modes", "far modes"])
def test_mmd_resolves_small_values_in_float32(case, backend):
    for seed in range(2):
        x, y, bandwidth = draw_close_pair(case, seed)
        x = x.astype(np.float32)
        y = y.astype(np.float32)
        expected = reference.compute_mmd(x, y, bandwidth)
        assert 3e-5 < expected < 3e-4
        arguments = kt.Gaussian(bandwidth), x, y[None], np.ones(3000), np.ones((1, 40)), ()
        result = compute_mmds(backend, *arguments)[0]
        assert result == pytest.approx(expected, rel=0.02 * max(1, (1e-4 / expected) ** 2))


@pytest.mark.parametrize("scale", [1e-10, 1.0, 1e10])
def test_mmd_precision_is_independent_of_kernel_scale(scale):
    x, y, bandwidth = draw_close_pair("discrete", seed=0)
    expected = reference.compute_mmd(x, y, bandwidth) * scale**0.5
    assert kt.mmd(x, y, scale * kt.Gaussian(bandwidth)) == pytest.approx(expected, rel=0.02)


def test_mmd_accepts_weights_offsets_and_plain_functions():
    rng = np.random.default_rng(0)
    u = rng.exponential(size=3000)
    v = rng.integers(3, size=40)
    expected = reference.compute_mmd(X, X[:40], 2.0, u, v)
    shifted = kt.mmd(X + 1e9, X[:40] + 1e9, kt.Gaussian(2.0), x_weights=u * 1e200, y_weights=v)
    assert shifted == pytest.approx(expected, rel=1e-4)

    def compute_gaussian(x, y):
        return jnp.exp(-jnp.sum((x - y) ** 2) / 8)

    assert kt.mmd(X, X[:40], compute_gaussian, x_weights=u, y_weights=v) == pytest.approx(
        expected, rel=1e-4
    )


def test_mmd_is_finite_for_extreme_values():
    assert kt.mmd(X, X, kt.Gaussian(2.0)) < 2e-5
    extreme = X.copy()
    extreme[:3] = [[1e300], [-1e300], [3e38]]
    for bandwidth in (1e-30, 1.0, 1e30):
        assert np.isfinite(kt.mmd(extreme, extreme[:40], kt.Gaussian(bandwidth)))


def test_mmd_bandwidth_gradient_matches_finite_difference():
    x = X[:700]
    y = X[700:740]
    gradient = jax.grad(lambda bandwidth: kt.mmd(x, y, kt.Gaussian(bandwidth)))(2.0)
    expected = (reference.compute_mmd(x, y, 2.001) - reference.compute_mmd(x, y, 1.999)) / 0.002
    assert gradient == pytest.approx(expected, rel=1e-3)


def test_kernels_act_on_raw_points():
    x, y = X[:2] + 1e9
    bandwidth = np.array([1.0, 2.0, 3.0])
    expected = reference.compute_gram(X[:1], X[1:2], bandwidth)[0, 0]
    assert kt.Gaussian(bandwidth)(x, y) == pytest.approx(expected, rel=1e-5)
    assert kt.Gaussian(2.0)(np.uint8([1]), np.uint8([3])) == pytest.approx(np.exp(-0.5))


def test_mmd_accepts_plain_function_on_uint8_vector():
    pixels = np.random.default_rng(0).integers(256, size=300, dtype=np.uint8)
    result = kt.mmd(pixels, pixels[:20], lambda x, y: jnp.exp(-((x - y) ** 2) / 5000))
    assert result == pytest.approx(reference.compute_mmd(pixels, pixels[:20], 50.0), rel=1e-4)
