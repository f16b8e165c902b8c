"""The level and power of the two-sample test."""

import re
from functools import partial

import jax
import numpy as np
import pytest
import reference
from sampling import draw_chain, draw_resampled

import jax_kt as kt
from jax_kt._backend.config import CPU
from jax_kt._linalg.gram_operator import GramOperator
from jax_kt._two_sample.block_sums import compute_block_sums
from jax_kt._two_sample.permutation import run_permutation_test
from jax_kt._two_sample.randomness import sample_labels, sample_permutation

KEY = jax.random.key(0)
CHAIN_SHAPE = (2400, 5)
SIMULATED_PERMUTATIONS = 199
# Batches of one length share a program.
BATCH_SIZE = 50

pytestmark = pytest.mark.usefixtures("no_shape_checks")


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def run_trial(trial, kernels=(), independent=False):
    key, x, y = trial
    return run_permutation_test(
        CPU,
        key=key,
        x=x,
        y=y,
        kernels=list(kernels),
        permutations=SIMULATED_PERMUTATIONS,
        independent=independent,
    )


@partial(jax.jit, static_argnames="independent")
def run_compiled_batch(trials, kernels=(), independent=False):
    return jax.lax.map(partial(run_trial, kernels=kernels, independent=independent), trials)


def simulate_p_values(draw_x, draw_y, trial_count, *, compiled=False, **options):
    """The p-values of the trials whose samples are long enough for the test.

    Compiling the whole test takes less time from about 400 trials of one shape.
    """
    pairs = [(draw_x(), draw_y()) for _ in range(trial_count)]
    xs, ys = (np.array(samples, np.float32) for samples in zip(*pairs, strict=True))
    keys = np.asarray(jax.random.key_data(jax.random.split(KEY, 1000)))[:trial_count]
    if compiled:
        batches = [np.split(array, trial_count // BATCH_SIZE) for array in (keys, xs, ys)]
        results = [run_compiled_batch(batch, **options) for batch in zip(*batches, strict=True)]
    else:
        with np.errstate(all="ignore"):
            results = [run_trial(trial, **options) for trial in zip(keys, xs, ys, strict=True)]
    p_values = np.hstack([result.p_value for result in results])
    required_counts = np.vstack([result.required_draw_counts for result in results])
    return p_values[(required_counts <= [[xs.shape[1], ys.shape[1]]]).all(axis=1)]


def compute_rejection_rate(draw_x, draw_y, trial_count, **options):
    p_values = simulate_p_values(draw_x, draw_y, trial_count, **options)
    assert len(p_values) == trial_count
    return np.mean(p_values <= 0.05)


def make_sampler(generator, draw_count, transform=lambda draws: draws):
    return lambda: transform(generator.normal(size=(draw_count, 5)))


def sort_rows(draws):
    return draws[draws[:, 0].argsort()]


@pytest.mark.slow
@pytest.mark.parametrize("transform, independent", [(sort_rows, True), (np.asarray, False)])
def test_null_p_values_are_uniform(transform, independent, generator):
    draw_y = make_sampler(generator, 530, transform)
    p_values = simulate_p_values(
        make_sampler(generator, 101), draw_y, 500, compiled=True, independent=independent
    )
    assert len(p_values) == 500
    for level in (0.05, 0.5):
        assert abs(np.mean(p_values <= level) - level) < 3 * np.sqrt(level * (1 - level) / 500)


def test_compression_keeps_power_for_unequal_odd_sizes(generator):
    draw_x = make_sampler(generator, 9000)
    draw_shifted = make_sampler(generator, 3001, lambda draws: draws + 0.05)
    assert compute_rejection_rate(draw_x, draw_shifted, 50) >= 0.9
    assert compute_rejection_rate(draw_x, make_sampler(generator, 3001), 50) <= 0.2


@pytest.mark.slow
def test_aggregation_detects_what_one_bandwidth_misses(generator):
    draw_x = make_sampler(generator, 101)
    draw_y = make_sampler(generator, 530, lambda draws: np.c_[np.sign(draws[:, :2]), draws[:, 2:]])
    wide_kernels = [kt.Gaussian(30.0), kt.Gaussian(30.0)]
    mixed_kernels = [kt.Gaussian(30.0), kt.Gaussian(0.7)]
    assert compute_rejection_rate(draw_x, draw_y, 50, kernels=wide_kernels) < 0.25
    assert compute_rejection_rate(draw_x, draw_y, 50, kernels=mixed_kernels) > 0.6
    draw_null = make_sampler(generator, 530)
    assert compute_rejection_rate(draw_x, draw_null, 300, kernels=mixed_kernels) < 0.09


def test_statistic_estimates_squared_mmd():
    x = reference.draw_normal(101, 5)
    y = reference.draw_normal(530, 5, 1) + 1
    result = kt.two_sample_test(KEY, x, y, kernel=[kt.Gaussian(30.0)])
    assert result.statistic == pytest.approx(reference.compute_mmd(x, y, 30.0) ** 2, rel=0.1)
    assert result.p_value == pytest.approx(0.001)


def test_constant_samples_are_not_rejected():
    result = kt.two_sample_test(KEY, np.zeros((101, 5)), np.zeros((530, 5)))
    assert result.p_value == pytest.approx(1)


CHAIN_SAMPLERS = {
    "autoregressive": lambda generator: draw_chain(generator, 0.9, CHAIN_SHAPE),
    "one slow coordinate": lambda generator: np.c_[
        draw_chain(generator, 0.9, (2400, 1)), generator.normal(size=(2400, 4))
    ],
    "slow variance": lambda generator: (
        generator.normal(size=CHAIN_SHAPE) * np.exp(draw_chain(generator, 0.9, (2400, 1)) / 2)
    ),
    "rejected moves": lambda generator: generator.normal(size=CHAIN_SHAPE)[
        np.cumsum(generator.random(2400) < 0.15)
    ],
    "interleaved": lambda generator: draw_chain(generator, 0.5, (300, 8, 5)).reshape(CHAIN_SHAPE),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAIN_SAMPLERS)
def test_level_holds_on_long_chains(name, generator):
    draw_sample = partial(CHAIN_SAMPLERS[name], generator)
    assert compute_rejection_rate(draw_sample, draw_sample, 200, compiled=True) <= 0.08


@pytest.mark.slow
def test_chain_against_fewer_independent_draws_keeps_level_and_power(generator):
    draw_x = partial(draw_chain, generator, 0.9, CHAIN_SHAPE)
    draw_shifted = make_sampler(generator, 530, lambda draws: draws + 0.3)
    assert compute_rejection_rate(draw_x, make_sampler(generator, 530), 200) <= 0.08
    assert compute_rejection_rate(draw_x, draw_shifted, 50) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "x_shape, y_shape, x_correlation, y_correlation",
    [
        ((40, 2), (40, 2), 0, 0),
        ((40, 2), (40, 2), 0.5, 0.5),
        ((100, 1), (100, 1), 0.3, 0.3),
        ((100, 1), (100, 1), 0.4, 0.4),
        ((100, 1), (100, 1), 0.5, 0),
        ((101, 5), (530, 5), 0.35, 0),
    ],
)
def test_level_holds_among_accepted_short_chains(
    x_shape, y_shape, x_correlation, y_correlation, generator
):
    draw_x = partial(draw_chain, generator, x_correlation, x_shape)
    draw_y = partial(draw_chain, generator, y_correlation, y_shape)
    p_values = simulate_p_values(draw_x, draw_y, 1000, compiled=True)
    assert len(p_values) > 200
    assert np.mean(p_values <= 0.05) <= 0.055


def test_short_samples_keep_power_or_are_refused(generator):
    def draw_sample(correlation, shift=0):
        return draw_chain(generator, correlation, (40, 2)) + shift

    assert compute_rejection_rate(partial(draw_sample, 0), partial(draw_sample, 0, 1), 50) > 0.95
    assert len(simulate_p_values(partial(draw_sample, 0.9), partial(draw_sample, 0.9), 50)) <= 2


def test_level_holds_on_resampled_and_shuffled_rows(generator):
    results = [
        kt.two_sample_test(
            key, draw_resampled(generator, 500, CHAIN_SHAPE), generator.normal(size=CHAIN_SHAPE)
        )
        for key in jax.random.split(KEY, 40)
    ]
    assert sum(result.reject for result in results) <= 5


def test_resampled_rows_are_detected_in_device_array(generator):
    x = np.float32(draw_resampled(generator, 500, CHAIN_SHAPE))
    y = np.float32(generator.normal(size=CHAIN_SHAPE))
    on_device = kt.two_sample_test(KEY, jax.device_put(x, jax.devices()[0]), y)
    np.testing.assert_allclose(
        on_device.statistic, kt.two_sample_test(KEY, x, y).statistic, atol=1e-6
    )


def test_chain_and_draw_axes_may_be_in_either_order(generator):
    x = draw_chain(generator, 0.9, (300, 8, 5))
    y = draw_chain(generator, 0.9, (300, 8, 5)).swapaxes(0, 1)
    stacked = kt.two_sample_test(KEY, x, y, sample_ndim=2)
    flat = kt.two_sample_test(KEY, x.swapaxes(0, 1).reshape(-1, 5), y.reshape(-1, 5))
    assert stacked.p_value == pytest.approx(float(flat.p_value), abs=0.005)
    assert stacked.statistic == pytest.approx(float(flat.statistic), abs=1e-5)


def test_chain_is_not_rejected_against_itself(generator):
    x = draw_chain(generator, 0.9, CHAIN_SHAPE)
    assert kt.two_sample_test(KEY, x, x).p_value > 0.5


def test_short_chain_error_advises_sufficient_length(generator):
    x = reference.draw_normal(101, 5)
    y = draw_chain(generator, 0.9, (5000, 5))
    with pytest.raises(ValueError, match=r"530 draws of y.*independent=True") as error:
        kt.two_sample_test(KEY, x, y[:530])
    advised_count = int(re.findall(r"about ([\d,]+)", str(error.value))[0].replace(",", ""))
    assert 1000 < advised_count < 3000
    assert 0 < kt.two_sample_test(KEY, x, y[:advised_count]).p_value <= 1


@pytest.mark.slow
def test_sorted_rows_are_refused_eagerly_and_at_run_time():
    x = reference.draw_normal(101, 5)
    y = reference.draw_normal(530, 5, 1)
    with pytest.raises(ValueError, match="independent=True"):
        kt.two_sample_test(KEY, x, sort_rows(y))
    run_mapped = jax.jit(jax.vmap(lambda y: kt.two_sample_test(KEY, x, y)))
    with pytest.raises(jax.errors.JaxRuntimeError, match="independent=True"):
        jax.block_until_ready(run_mapped(np.stack([y, sort_rows(y)])))
    result = run_mapped(np.stack([y, y + 1]))
    assert result.reject.tolist() == [False, True]
    np.testing.assert_allclose(result.p_value[0], kt.two_sample_test(KEY, x, y).p_value, atol=0.005)


def test_heavy_tails_and_ties_are_not_refused_as_dependence(generator):
    draw_heavy_tailed = partial(generator.standard_cauchy, (101, 5))

    def draw_binary():
        return generator.random((530, 5)) < 0.03

    assert len(simulate_p_values(draw_heavy_tailed, draw_binary, 200)) == 200


def test_two_draws_in_each_sample_are_not_rejected():
    assert not kt.two_sample_test(KEY, np.array([0.0, 1.0]), np.array([5.0, 6.0])).reject


@pytest.mark.parametrize("block_count, block_size", [(23, 30), (3, 301)])
def test_compute_block_sums_matches_dense_gram(block_count, block_size, generator):
    points = reference.draw_normal(block_count * block_size, 2)
    weights = generator.random((block_count, block_size)) / block_size

    @jax.jit
    def compute_sums(points, weights):
        return compute_block_sums(GramOperator(kt.Gaussian(1.0), points, CPU), weights)

    gram = reference.compute_gram(points, points, 1.0).reshape(weights.shape * 2)
    expected = np.einsum("ai,aibj,bj->ab", weights, gram, weights)
    np.testing.assert_allclose(compute_sums(points, weights), expected, rtol=1e-5)


def test_sample_labels_is_uniform_over_subsets(generator):
    labels = np.asarray(jax.jit(sample_labels, static_argnums=1)(generator.random((6, 3000)), 2))
    assert labels[0].tolist() == [True, True, False, False, False, False]
    assert (labels.sum(axis=1) == 2).all()
    _, counts = np.unique(labels[1:], axis=0, return_counts=True)
    assert len(counts) == 15
    # The 99.9% quantile of the chi-squared distribution with 14 degrees of freedom.
    assert np.sum((counts - 200) ** 2 / 200) < 36.1


def test_sample_permutation_is_uniform():
    keys = jax.random.split(KEY, 24_000)
    orders = np.asarray(jax.jit(jax.vmap(lambda key: sample_permutation(key, 5, 5)))(keys))
    assert (np.sort(orders) == np.arange(5)).all()
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 120
    assert np.sum((counts - 200) ** 2 / 200) < 170
