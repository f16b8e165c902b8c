"""The default kernel, judged by what users compute."""

from functools import partial

import equinox as eqx
import jax
import numpy as np
import pytest
import reference
from canonical import LONG_SAMPLE, LONG_SAMPLE_4D
from input_support import read_input

import jax_kt as kt

KEYS = jax.random.split(jax.random.key(0), 4)
SIZE = 100
X = LONG_SAMPLE[:9000]
CAUCHY = X[:, 1] / reference.draw_normal(len(X), 1, seed=1)[:, 0]
SKEWED = np.c_[np.exp(2 * X[:, 0]), np.abs(CAUCHY), X[:, 2] ** 2]


def select_with_each_key(x):
    return [np.asarray(kt.thin(key, x, SIZE).indices) for key in KEYS]


def compute_gain(values, selections):
    """The error of independent draws in the means of `values`, over that of the `selections`."""
    errors = [values[indices].mean(axis=0) - values.mean(axis=0) for indices in selections]
    return np.sqrt(np.mean(values.var(axis=0)) / SIZE / np.mean(np.square(errors)))


def build_operator(samples, row_count):
    """For the first `row_count` points, whose features NumPy computes without compiling."""
    measure = jax.device_get(read_input(samples).build_measure())
    return measure.select_points(np.arange(row_count)).build_operator()


@jax.jit
def compute_matrix(operator):
    return operator.compute_matrix()


def test_thin_matches_quantiles_of_skewed_marginals():
    levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    is_below = SKEWED[:, None] <= np.quantile(SKEWED, levels, axis=0)[None]
    fractions = [is_below[indices].mean(axis=0) for indices in select_with_each_key(SKEWED)]
    assert np.abs(np.mean(fractions, axis=0) - levels[:, None]).max() <= 1.001 / SIZE


def test_thin_matches_narrow_direction_of_correlated_sample():
    selections = select_with_each_key(np.c_[X[:, 0], X[:, 0] + 0.01 * X[:, 1], X[:, 2]])
    assert compute_gain(X[:, 1:2], selections) > 30
    assert compute_gain(X[:, 1:2] ** 2, selections) > 4


def test_whitening_does_not_amplify_rounding_errors():
    first, second = X[:, :2].astype(np.float32).T
    for third in (first, first + second, 1 - first / 3 - second, 0 * first):
        assert read_input(np.c_[first, second, third]).kernel.rank == pytest.approx(2, abs=0.01)
    mixed = np.c_[X[:, 0] > 1, np.round(X[:, 1]), X[:, 2] * (X[:, 0] > 0)]
    assert compute_gain(mixed / mixed.std(axis=0), select_with_each_key(mixed)) > 8


def test_default_kernel_is_positive_definite_on_raw_coordinates_and_matches_its_tiles():
    x = SKEWED + 1e9
    kernel = read_input(x).kernel
    gram = np.asarray(compute_matrix(build_operator(x, 410)), float)
    assert np.linalg.eigvalsh(gram[:40, :40])[0] > 0
    np.testing.assert_allclose([kernel(x[0], y) for y in x[:5]], gram[0, :5], rtol=1e-4)
    signed_weights = np.r_[np.full(400, 1 / 400), np.full(10, -1 / 10)]
    expected = np.sqrt(signed_weights @ gram @ signed_weights)
    assert kt.mmd(x[:400], x[400:410], kernel) == pytest.approx(expected, rel=1e-3)


def test_default_kernel_dominates_its_explicit_features():
    # The guarantee needs this: removing that part of an error must not enlarge the error.
    operator = build_operator(SKEWED, 150)
    error = np.float32(X[:150, 0])

    @jax.jit
    def compute_features_and_product(operator, error):
        zeros = operator.kernel.make_zero_coefficients(np.float32, 10**6)
        combine_features = partial(operator.kernel.combine_features, operator.features)
        (coefficients,) = jax.linear_transpose(combine_features, zeros)(error)
        return jax.jacfwd(combine_features)(zeros), combine_features(coefficients)

    jacobians, product = compute_features_and_product(operator, error)
    features = np.hstack([np.asarray(part, float).reshape(150, -1) for part in jacobians])
    np.testing.assert_allclose(product, features @ (features.T @ error), rtol=1e-3, atol=1e-2)
    gram = np.asarray(compute_matrix(operator), float)
    remainder = gram - features @ features.T
    assert np.linalg.eigvalsh(remainder)[0] > -1e-6 * gram.max()
    assert np.trace(remainder) < 0.9 * np.trace(gram)


@pytest.mark.slow
def test_mmd_is_differentiable_in_default_bandwidths():
    with jax.enable_x64(True):
        kernel = read_input(X).kernel

        @jax.jit
        @jax.value_and_grad
        def compute_error(factor):
            bandwidth = factor * kernel.bandwidth
            scaled = eqx.tree_at(lambda kernel: kernel.gaussian.bandwidth, kernel, bandwidth)
            return kt.mmd(X[:300], X[300:320], scaled)

        expected = (float(compute_error(1.100001)[0]) - float(compute_error(1.099999)[0])) / 2e-6
        assert float(compute_error(1.1)[1]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_stream_does_not_depend_on_its_pilot():
    x = LONG_SAMPLE_4D
    stream = kt.Stream(1e-3 * x[:1] + 40, SIZE).update(KEYS[0], x)
    selections = [np.asarray(stream.finish(key)[1].indices) for key in KEYS]
    assert compute_gain(x, selections) > 30
    assert compute_gain(x < 0, selections) > 4
    points, coreset = stream.finish(KEYS[0])
    assert kt.mmd(x, points, coreset.kernel) < kt.mmd(x, x[:SIZE], coreset.kernel) / 5
