"""Each kernel against an independent formula, and its powers against convolution."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from scipy import interpolate, special
from scipy.spatial.distance import cdist

import jax_kt as kt
from jax_kt._backend.config import CPU

SCALES = np.array([1.5, 0.7, 2.0, 1.1, 3.0, 2.5])
# Distances have the largest rounding errors between repeated and nearly repeated points.
X = np.vstack([reference.draw_normal(30, 6)] * 2) + np.repeat([0, 0, 0.05], 20)[:, None]


def make_matern_formula(s):
    def evaluate_matern(z):
        r = np.maximum(np.linalg.norm(z, axis=-1), 1e-30)
        return np.where(r > 1e-30, 2 ** (1 - s) / special.gamma(s) * r**s * special.kv(s, r), 1)

    return evaluate_matern


def make_spline_formula(order):
    basis = interpolate.BSpline.basis_element(np.arange(order + 2) - (order + 1) / 2, False)
    return lambda z: np.nan_to_num(basis(z) / basis(0)).prod(axis=-1)


def make_sobolev_formula(s):
    frequencies = np.arange(1.0, 200)

    def evaluate_sobolev(z):
        if s == 1:
            # The Fourier series converges slowly, but equals a Bernoulli polynomial.
            series = np.pi**2 * ((z % 1) ** 2 - z % 1 + 1 / 6)
        else:
            series = np.cos(2 * np.pi * z[..., None] * frequencies) @ frequencies ** (-2 * s)
        return ((1 + 2 * series) / (1 + 2 * special.zeta(2 * s))).prod(axis=-1)

    return evaluate_sobolev


def evaluate_imq(z, exponent=0.5):
    return (1 + (z * z).sum(axis=-1)) ** -exponent


def evaluate_laplace(z):
    return np.exp(-np.linalg.norm(z, axis=-1))


def build_composite_kernel(bandwidth):
    product = np.float64(2) * kt.IMQ(bandwidth) * kt.Laplace(bandwidth)
    return sum([product, kt.IMQ(bandwidth) / 4])


# A function from a bandwidth to a kernel, and the kernel's formula in (x - y) / bandwidth.
CASES = {
    "Laplace": (kt.Laplace, evaluate_laplace),
    **{
        f"Matern {s}": (partial(kt.Matern, s), make_matern_formula(s))
        for s in (0.2, 1, 1.7, 2.5, 9)
    },
    "IMQ": (kt.IMQ, evaluate_imq),
    "IMQ 1.75": (partial(kt.IMQ, exponent=1.75), partial(evaluate_imq, exponent=1.75)),
    **{
        f"BSpline {order}": (partial(kt.BSpline, order), make_spline_formula(order))
        for order in (1, 7)
    },
    "Sinc": (kt.Sinc, lambda z: np.sinc(z / np.pi).prod(axis=-1)),
    **{f"Sobolev {s}": (partial(kt.Sobolev, s), make_sobolev_formula(s)) for s in (1, 3)},
    "composite": (
        build_composite_kernel,
        lambda z: 2 * evaluate_imq(z) * evaluate_laplace(z) + evaluate_imq(z) / 4,
    ),
}


@jax.jit
def compute_calls_tile_and_diagonal(kernel, x):
    operator = kt.Measure(x, None, kernel, CPU).build_operator()
    all_indices = jnp.arange(len(x))
    calls = jax.vmap(jax.vmap(kernel, (None, 0)), (0, None))(x, x)
    tile = operator.compute_rows(all_indices, operator.gather_columns(all_indices))
    return calls, tile, operator.compute_diagonal()


@pytest.mark.parametrize("name", CASES)
def test_kernel_values_match_formula(name):
    build_kernel, formula = CASES[name]
    calls, tile, diagonal = jax.device_get(compute_calls_tile_and_diagonal(build_kernel(SCALES), X))
    np.testing.assert_allclose(calls, formula((X[:, None] - X[None]) / SCALES), atol=3e-6)
    np.testing.assert_allclose(tile, calls, atol=1e-4)
    np.testing.assert_allclose(np.diag(tile, 30)[:10], diagonal[:10], atol=1e-5)
    np.testing.assert_allclose(diagonal, np.diag(calls), atol=3e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_kernel_gradients_match_formula_and_are_finite_at_zero_distance(name):
    build_kernel, formula = CASES[name]
    compute_gradients = jax.jit(
        jax.grad(lambda factor, x, y: build_kernel(factor * SCALES)(x, y), (0, 1))
    )
    x = X[0]
    y = x + 0.1 * X[1]
    z = (x - y) / SCALES
    step = 1e-5
    expected = (formula(z / (1 + step)) - formula(z / (1 - step))) / (2 * step)
    assert compute_gradients(1.0, x, y)[0] == pytest.approx(expected, rel=2e-3)
    assert all(np.isfinite(gradient).all() for gradient in compute_gradients(1.0, x, x))


@pytest.mark.parametrize("smoothness", [0.02, 0.3, 0.999, 1.25, 4, 30])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-9)])
def test_matern_matches_formula_at_every_distance(smoothness, dtype, tolerance):
    r = np.geomspace(1e-8, 300, 500)
    with jax.enable_x64(dtype == "float64"):
        values = jax.jit(lambda squares: kt.Matern(smoothness).profile(squares))(
            (r**2).astype(dtype)
        )
    np.testing.assert_allclose(values, make_matern_formula(smoothness)(r[:, None]), atol=tolerance)


def test_energy_kernel_gives_energy_distance():
    x = X[:40] + 1e6
    y = 1.2 * X[40:] + 1e6
    expected = 2 * cdist(x, y).mean() - cdist(x, x).mean() - cdist(y, y).mean()
    assert kt.mmd(x, y, kt.Energy()) ** 2 == pytest.approx(expected, rel=1e-5)
    calls, tile, diagonal = compute_calls_tile_and_diagonal(kt.Energy(SCALES), X)
    np.testing.assert_allclose(tile, calls, atol=1e-4)
    np.testing.assert_allclose(diagonal, np.diag(calls), rtol=1e-6)
    assert not (kt.Energy() * kt.Gaussian()).supports_centring


def evaluate_from_origin(kernel, points):
    return np.asarray(jax.jit(jax.vmap(kernel, (0, None)))(points, 0.0))


@pytest.mark.parametrize(
    "kernel", [kt.Gaussian(1.3), kt.Matern(2.2, 0.8), 3 * kt.Matern(1.5), kt.BSpline(7, 1.5)]
)
def test_root_convolves_to_its_kernel(kernel):
    grid = np.linspace(-20, 20, 4001)[:, None]
    expected = evaluate_from_origin(kernel, grid)
    root = evaluate_from_origin(kernel.root(1), grid)
    actual = np.convolve(root, root, "same")
    np.testing.assert_allclose(actual / actual.max(), expected / expected.max(), atol=1e-4)


def test_power_raises_fourier_transform_to_exponent():
    axis = np.fft.fftfreq(512, 1 / 40)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)

    def compute_spectrum(kernel):
        spectrum = np.fft.fft2(evaluate_from_origin(kernel, grid).reshape(512, 512)).real[0, :12]
        return spectrum / spectrum[0]

    kernel = kt.Matern(2.5)
    expected = compute_spectrum(kernel) ** 0.7
    np.testing.assert_allclose(expected, compute_spectrum(kernel.power(0.7, 2)), rtol=1e-3)


def test_root_power_and_plus_return_published_kernels():
    assert kt.BSpline(5).root(2).order == 3
    assert kt.IMQ(2.0, 1.0).root(4).exponent == 1.5
    assert kt.Sobolev(4).root(3).smoothness == 2
    assert isinstance(kt.Sinc().power(0.6, 3), kt.Sinc)
    plus = (5 * kt.Gaussian(2.0)).plus(0.5, 6)
    expected = sum(reference.compute_gram(X[:1], X[1:2], bandwidth) for bandwidth in (2.0, 2**0.5))
    assert plus(X[0], X[1]) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kt.Laplace().root(3), r"0.75 < alpha <= 1"),
        (lambda: kt.Matern(1).power(0.6, 4), r"0.6667 < alpha"),
        (lambda: kt.IMQ().power(0.7, 2), "alpha = 0.5 or 1"),
        (lambda: kt.BSpline(3).power(0.6, 2), "multiple of 1/4"),
        (lambda: kt.Energy().plus(0.5, 2), "alpha = 1"),
        (lambda: kt.Gaussian().power(0.3, 2), r"\[0.5, 1\]"),
        (lambda: kt.Matern(0), "smoothness"),
        (lambda: kt.BSpline(2), "odd"),
        (lambda: -2 * kt.Gaussian(), "positive"),
        (lambda: kt.mmd(X, X, kt.Sinc([1, 2]) + kt.IMQ()), "6 coordinates"),
    ],
)
def test_errors_give_the_valid_range(call, message):
    with pytest.raises(ValueError, match=message):
        call()
