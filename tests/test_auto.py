"""The default method: its guarantee, its stages and its backends."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from canonical import LONG_SAMPLE, LONG_SAMPLE_4D, SHORT_SAMPLE, SIZE

import jax_kt as kt
from jax_kt._backend.config import ACCELERATOR, CPU
from jax_kt._halving.levels import halve_repeatedly
from jax_kt._methods.auto.config import AUTO_CONFIGS, AutoConfig
from jax_kt._methods.auto.swaps import refine_by_swaps
from jax_kt._statistics.resampling import Slots
from jax_kt._summary.pool import Summary
from jax_kt._summary.subset import halve_slots
from jax_kt._summary.summary import summarise_measure

KEY = jax.random.key(0)


def run_swaps(gram, initial):
    size = len(initial)
    return refine_by_swaps(
        CPU,
        gram=gram,
        initial=initial,
        initial_residual=jnp.full(len(gram), -size / len(gram)).at[initial].add(1),
        target_offset=jnp.zeros(len(gram)),
        max_multiplicities=jnp.ones(len(gram), int),
        active_mask=jnp.ones(size, bool),
        round_count=6,
        config=AutoConfig(),
    )


def test_refine_by_swaps_never_returns_worse_than_its_start():
    x = reference.draw_normal(512, 3)
    refine_coreset = jax.jit(run_swaps)
    for bandwidth in (0.05, 0.5, 2.0, 8.0):
        gram = reference.compute_gram(x, x, bandwidth)
        coreset = np.arange(32)
        errors = []
        # Each start is better than the last, and soon too good to improve in six rounds.
        for _ in range(12):
            errors.append(reference.compute_mmd(x, x[coreset], bandwidth))
            coreset = np.asarray(refine_coreset(gram, coreset))
            assert len(set(coreset)) == 32
        assert (np.diff(errors) <= 1e-3 * errors[0]).all()
        assert errors[-1] < errors[0]


def test_halve_repeatedly_matches_reference():
    x = reference.draw_normal(256, 2)
    gram = reference.compute_gram(x, x, 1.0)
    uniforms = np.random.default_rng(0).random(192, np.float32)
    expected = np.arange(256)
    remaining_uniforms = iter(uniforms)
    for _ in range(2):
        kept = []
        for block in expected.reshape(-1, 64):
            signs = np.zeros(256)
            max_norm = 0
            for first, second in block.reshape(-1, 2):
                f = gram[first] - gram[second]
                norm = np.sqrt(f[first] - f[second])
                max_norm = max(max_norm, norm)
                threshold = norm * max_norm * (0.5 + np.log(2 / (0.25 / 512)))
                keep_second = next(remaining_uniforms) < (1 + signs @ f / threshold) / 2
                signs[[first, second]] = (-1, 1) if keep_second else (1, -1)
                kept.append(second if keep_second else first)
        expected = np.array(kept)

    @jax.jit
    def halve_twice(gram):
        slots = Slots(jnp.arange(256), jnp.ones(256))
        return halve_repeatedly(
            lambda i: gram[i][:, i], slots, uniforms, block_size=64, level_count=2, backend=CPU
        )

    actual = halve_twice(gram)
    np.testing.assert_array_equal(actual.indices, expected)
    np.testing.assert_array_equal(actual.weights, 4)


def test_thin_shares_its_selection_programs_between_kernels_and_dimensions(monkeypatch):
    kt.thin(KEY, SHORT_SAMPLE, SIZE, kernel=kt.Gaussian())
    # Tracing either selection stage again would call one of these.
    monkeypatch.setattr("jax_kt._methods.auto.swaps._build_schedule", None)
    monkeypatch.setattr("jax_kt._methods.auto.selection.halve_repeatedly", None)
    x = reference.draw_normal(990, 5)
    weights = np.exp(x[:, 0] / 2)
    coreset = kt.thin(KEY, {"x": x}, SIZE - 1, weights=weights)
    np.testing.assert_allclose(coreset.take(x).mean(axis=0), np.average(x, 0, weights), atol=0.03)


@pytest.mark.slow
def test_thin_is_never_worse_than_halving_candidate(monkeypatch):
    x = LONG_SAMPLE[:6000]

    def compute_errors():
        errors = []
        for seed, bandwidth in enumerate([0.1, 0.5, 1.0, 3.0, 10.0]):
            kernel = kt.Gaussian(bandwidth)
            coreset = kt.thin(jax.random.key(seed), x, 48, kernel=kernel, method=kt.Auto("fast"))
            errors.append(reference.compute_mmd(x, coreset.take(x), bandwidth))
        return np.array(errors)

    refined_errors = compute_errors()
    monkeypatch.setattr(
        "jax_kt._methods.auto.selection.refine_by_swaps", lambda _, initial, **__: initial
    )
    candidate_errors = compute_errors()
    assert (refined_errors <= candidate_errors).all()
    assert refined_errors[-1] < candidate_errors[-1] / 2


@pytest.mark.slow
def test_each_effort_has_less_error_than_previous():
    # Shorter inputs get so many rounds by default that "best" has little left to gain.
    x = LONG_SAMPLE[:6000]

    def compute_mean_error(effort):
        errors = []
        for key in jax.random.split(KEY, 4):
            coreset = kt.thin(key, x, 48, kernel=kt.Gaussian(2.5), method=kt.Auto(effort))
            assert len(set(coreset.indices.tolist())) == 48
            errors.append(reference.compute_mmd(x, coreset.take(x), 2.5))
        return np.mean(errors)

    errors = {effort: compute_mean_error(effort) for effort in AUTO_CONFIGS}
    assert errors["best"] < 0.9 * errors["balanced"]
    assert errors["balanced"] < 0.9 * errors["fast"]


@pytest.mark.slow
def test_landmark_correction_reduces_error_of_summary():
    x = reference.draw_normal(4096, 3)
    measure = kt.Measure(jnp.asarray(x), None, kt.Gaussian(2.0), CPU)
    subset = jax.jit(lambda measure: summarise_measure(CPU, KEY, measure, 1024))(measure)
    points = x[subset.indices]
    plain_error = reference.compute_mmd(x, points, 2.0, y_weights=subset.weights)
    corrected_error = reference.compute_mmd(x, points, 2.0, y_weights=subset.corrected_weights)
    assert corrected_error < plain_error / 20


@pytest.mark.slow
def test_auto_beats_kernel_thinning_equally_on_both_backends():
    x = LONG_SAMPLE_4D

    def compute_mean_error(method, backend):
        summary = Summary(kt.Measure(x.astype(np.float32), None, kt.Gaussian(3.0)), len(x))
        errors = []
        for seed in range(3):
            key = jax.random.key(seed)
            selection = method.select_points(backend, key=key, summary=summary, size=100)
            errors.append(reference.compute_mmd(x, x[selection.indices], 3.0))
        return np.mean(errors)

    cpu_error = compute_mean_error(kt.Auto(), CPU)
    assert compute_mean_error(kt.Auto(), ACCELERATOR) < 1.15 * cpu_error
    assert cpu_error < compute_mean_error(kt.KernelThinning(), CPU) / 1.7


def find_copies_in_loops(function, shape):
    """The shapes of the arrays of at least 10^6 elements that a compiled loop body copies."""
    text = jax.jit(function).lower(jax.ShapeDtypeStruct(shape, np.float32)).compile().as_text()
    computations = re.findall(r"^%(\S+) \(.*\{\n((?:  .*\n)*)", text, re.MULTILINE)
    loop_bodies = "".join(body for name, body in computations if f"body=%{name}," in text)
    copied_shapes = re.findall(r"[fs]32\[([\d,]+)\]\S* copy\(", loop_bodies)
    return [shape for shape in copied_shapes if np.prod(np.array(shape.split(","), int)) >= 10**6]


@pytest.mark.usefixtures("on_cpu")
def test_find_copies_in_loops_detects_known_copy():
    def run_with_previous_state(queue):
        def update_state(index, state):
            return state[0].at[index].add(state[1][index + 1]), state[0]

        return jax.lax.fori_loop(0, 9, update_state, (queue, -queue))

    assert find_copies_in_loops(run_with_previous_state, (2**20,))


@pytest.mark.usefixtures("on_cpu")
def test_halve_slots_does_not_copy_its_queue_in_every_step():
    def halve_points(x):
        operator = kt.Measure(x, None, kt.Gaussian(), CPU).build_operator()
        slots = Slots(jnp.arange(len(x)), x[:, 0])
        return halve_slots(KEY, operator, slots, block_size=64, level_count=7)

    assert not find_copies_in_loops(halve_points, (2**20, 2))


@pytest.mark.usefixtures("on_cpu")
def test_refine_by_swaps_does_not_copy_gram_matrix():
    assert not find_copies_in_loops(lambda gram: run_swaps(gram, jnp.arange(256)), (4128, 4128))


@pytest.mark.slow
def test_thin_builds_large_coreset_in_parts():
    x = np.sort(reference.draw_normal(6001, 1), axis=0)
    coreset = kt.thin(KEY, x, 2051, kernel=kt.Gaussian(0.5), method=kt.Auto("fast"))
    assert len(set(coreset.indices.tolist())) == 2051
    assert coreset.indices.max() < 6001
    error = reference.compute_mmd(x, coreset.take(x), 0.5)
    assert error < reference.compute_random_mmd(x, 2051, 0.5) / 10


def test_thin_to_size_one_selects_best_single_point():
    x = reference.draw_normal(200, 2)
    coreset = kt.thin(KEY, x, 1, kernel=kt.Gaussian(1.0))
    assert coreset.indices[0] == reference.compute_gram(x, x, 1.0).sum(axis=1).argmax()


def compute_hamming_similarity(x, y):
    assert x.dtype == jnp.int32
    return jnp.mean((x == y) & (x >= 2**30))


@pytest.mark.parametrize("code_count", [3, 4])
def test_user_kernel_receives_integer_codes_unchanged(code_count):
    # Neighbouring codes this large are equal in float32.
    codes = 2**30 + np.random.default_rng(0).integers(code_count, size=(1000, 5))
    points = kt.thin(KEY, codes, SIZE, kernel=compute_hamming_similarity).take(codes)
    for code in np.unique(codes):
        expected_counts = SIZE * (codes == code).mean(axis=0)
        assert np.abs((points == code).sum(axis=0) - expected_counts).max() < 1.5
