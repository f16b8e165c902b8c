"""`Stream`. Each structure, dtype and kernel of a stream compiles its own programs."""

import dataclasses
import gzip
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from canonical import SIZE

import jax_kt as kt

KEY = jax.random.key(0)
BANDWIDTH = 2.0
KERNEL = kt.Gaussian(BANDWIDTH)


def draw_drifting_chain(draw_count):
    """It lies so far from the origin that float32 cannot resolve it."""
    return reference.draw_normal(draw_count, 2) + np.linspace(0, 4, draw_count)[:, None] + 1e9


X = draw_drifting_chain(21_000)


def make_empty_stream():
    return kt.Stream(X[:100], SIZE, KERNEL)


def update_stream(batches, stream=None, first_seed=0):
    stream = stream or make_empty_stream()
    for seed, batch in enumerate(batches, first_seed):
        stream = stream.update(jax.random.key(seed), batch)
    return stream


@pytest.mark.slow
def test_stream_matches_thin_and_returns_exact_draws():
    stream = update_stream(np.split(X, [1, 1, 700, 9000, 9003]))
    stream_errors = []
    thin_errors = []
    for key in jax.random.split(KEY, 4):
        points, coreset = stream.finish(key)
        np.testing.assert_array_equal(points, coreset.take(X), strict=True)
        assert (np.diff(coreset.indices) > 0).all()
        stream_errors.append(reference.compute_mmd(X, points, BANDWIDTH))
        thinned = kt.thin(key, X, SIZE, kernel=KERNEL).take(X)
        thin_errors.append(reference.compute_mmd(X, thinned, BANDWIDTH))
    assert np.mean(stream_errors) < 1.3 * np.mean(thin_errors)


@pytest.mark.slow
def test_rough_merges_add_little_error_to_long_stream():
    x = draw_drifting_chain(400_000)
    stream = update_stream(np.split(x, 4))
    assert stream.state.occupied[5:].any()
    # The error in the mean embedding at some probes, as the MMD would take quadratic time.
    probes = x[::4000]
    expected = reference.compute_gram(probes, x, BANDWIDTH).mean(axis=1)

    def compute_error(select_points):
        embeddings = [
            reference.compute_gram(probes, select_points(key), BANDWIDTH).mean(axis=1)
            for key in jax.random.split(KEY, 24)
        ]
        return np.std(embeddings - expected)

    thin_error = compute_error(lambda key: kt.thin(key, x, SIZE, kernel=KERNEL).take(x))
    assert compute_error(lambda key: stream.finish(key)[0]) < 1.3 * thin_error


@pytest.mark.slow
def test_weights_keep_their_scale_across_batches():
    batches = np.split(X, 7)
    batch_weights = np.random.default_rng(0).exponential(size=(7, 3000))
    batch_weights *= np.array([[0], [1e-200], [1e150], [3e150], [1e-30], [0], [1e149]])
    batch_weights[:, ::2] = 0
    stream = make_empty_stream().update(KEY, batches[0], weights=batch_weights[0])
    with pytest.raises(ValueError, match="all be zero"):
        stream.finish(KEY)
    for batch, weights in zip(batches[1:], batch_weights[1:], strict=True):
        stream = stream.update(KEY, batch, weights=weights)
    points, coreset = stream.finish(KEY)
    weights = batch_weights.ravel()
    assert (weights[coreset.indices] > 1e140).all()
    assert reference.compute_mmd(X, points, BANDWIDTH, weights) < 0.01
    with pytest.raises(ValueError, match="weighted stream"):
        kt.reweight(X, coreset)
    optimal_weights = kt.reweight(X, coreset, weights=weights).weights
    assert reference.compute_mmd(X, points, BANDWIDTH, weights, optimal_weights) < 0.003


def test_finish_succeeds_once_stream_has_size_draws():
    stream = update_stream([X[: SIZE - 1]])
    with pytest.raises(ValueError, match="fewer than"):
        stream.finish(KEY)
    _, coreset = stream.update(KEY, X[:1]).finish(KEY)
    np.testing.assert_array_equal(coreset.indices, np.arange(SIZE))


@pytest.mark.slow
def test_batches_of_any_length_share_their_programs(no_compilation):
    # A short and a long batch that cause no merge, and then two that do.
    stream = update_stream([X[:5], X[:5], X[:4097], X[:4090], X[:8192]])
    with no_compilation():
        stream.update(KEY, X[:77]).update(KEY, X[:5000]).update(KEY, X).update(KEY, X[:4096])


@pytest.mark.parametrize("first_length", [1, 4095, 4096, 8191])
def test_update_merges_when_second_buffer_is_full(first_length):
    stream = update_stream([X[:first_length], X[first_length:8191]])
    assert np.flatnonzero(stream.state.occupied).tolist() == [0]
    state = jax.device_get(stream.update(KEY, X[:1]).state)
    assert np.flatnonzero(state.occupied).tolist() == [1]
    assert state.levels.weights[1].sum() == pytest.approx(8192)


def test_resumed_stream_equals_uninterrupted_one(tmp_path):
    batches = np.split(X, 6)
    eqx.tree_serialise_leaves(tmp_path / "stream.eqx", update_stream(batches[:3]))
    template = kt.Stream(X[-9:], SIZE, kt.Gaussian(1.0))
    loaded = eqx.tree_deserialise_leaves(tmp_path / "stream.eqx", template)
    assert eqx.tree_equal(update_stream(batches[3:], loaded, first_seed=3), update_stream(batches))


@pytest.mark.slow
def test_load_opens_stream_saved_in_format_1(tmp_path):
    # The file holds `update_stream([draws])`.
    draws = np.c_[np.arange(9000) % 7, np.arange(9000) % 11] + 1e9
    path = tmp_path / "old.eqx"
    path.write_bytes(
        gzip.decompress((Path(__file__).parent / "stream_format_1.eqx.gz").read_bytes())
    )
    stream = kt.load(path, like=make_empty_stream())
    # The file's one bandwidth could as well have been the default kernel's.
    assert eqx.tree_equal(kt.load(path, kt.Stream(X, SIZE)).kernel, KERNEL)
    for _ in range(2):
        loaded = kt.load(path, kt.Stream(X, SIZE))
        eqx.tree_serialise_leaves(path, loaded)
        assert eqx.tree_equal(loaded.state, stream.state)
    assert stream.update(KEY, draws).finish(KEY)[1].draws == 2 * len(draws)
    points, coreset = stream.finish(KEY)
    np.testing.assert_array_equal(points, coreset.take(draws))
    error = reference.compute_mmd(draws, points, BANDWIDTH)
    assert error < reference.compute_random_mmd(draws, SIZE, BANDWIDTH) / 5


def test_rejected_batch_leaves_stream_usable():
    stream = update_stream([X[:1000]])
    for batch, message in [
        (X[:9] * np.nan, "row 0"),
        (X[0], "leading axis"),
        ({"x": X}, "structure"),
        (X * 1e-3, "from the pilot's median"),
    ]:
        with pytest.raises(ValueError, match=message):
            stream.update(KEY, batch)
    assert stream.finish(KEY)[1].draws == 1000


def test_indices_stay_exact_past_32_bits():
    start = 2**32 - 1000
    seen = jnp.array([0, start], jnp.uint32)
    stream = eqx.tree_at(lambda stream: stream.state.seen, make_empty_stream(), seen)
    points, coreset = update_stream(np.split(X[:5000], 2), stream).finish(KEY)
    assert coreset.indices.max() > 2**32
    assert (np.diff(coreset.indices) > 0).all()
    np.testing.assert_array_equal(points, X[coreset.indices - start])


def test_top_level_absorbs_buffers_without_losing_weight():
    stream = update_stream([X[:4096]])
    state = jax.device_get(stream.state)
    levels = jax.tree.map(lambda leaf: np.repeat(leaf[:1], len(leaf), 0), state.levels)
    full_state = state._replace(levels=levels, occupied=np.ones_like(state.occupied))
    full_stream = eqx.tree_at(lambda stream: stream.state, stream, jax.device_put(full_state))
    state = jax.device_get(full_stream.update(KEY, X[:4096]).state)
    assert state.occupied.tolist() == [False] * 11 + [True]
    assert state.levels.weights[-1].sum() == pytest.approx(13 * 4096)


@pytest.mark.slow
def test_stream_can_be_carry_of_scan():
    def take_step(carry, key):
        position, stream = carry
        move_key, stream_key = jax.random.split(key)
        position = 0.8 * position + 0.6 * jax.random.normal(move_key, (2,))
        return (position, stream.update(stream_key, {"x": position[None]})), position

    empty_stream = kt.Stream({"x": reference.draw_normal(500, 2)}, SIZE)
    carry = jnp.zeros(2), empty_stream
    (_, stream), chain = jax.lax.scan(take_step, carry, jax.random.split(KEY, 9000))
    finish_stream = jax.jit(lambda stream: stream.finish(KEY))
    points, coreset = finish_stream(stream)
    chain = np.asarray(chain)
    np.testing.assert_array_equal(points["x"], chain[coreset.indices])
    assert np.abs(np.asarray(points["x"]).mean(0) - chain.mean(0)).max() < 0.2 / np.sqrt(SIZE)

    # The same program learns at run time that this stream has scores.
    biased = chain[:4000] + 0.5
    points, _ = finish_stream(empty_stream.update(KEY, {"x": biased}, scores={"x": -biased}))
    np.testing.assert_allclose(np.asarray(points["x"]).mean(axis=0), 0, atol=0.03)


@pytest.mark.slow
def test_stream_without_scores_traces_no_debiasing_under_jit(monkeypatch):
    monkeypatch.setattr("jax_kt._execution.stream_scores.compute_debiased_weights", None)

    def select_points(x):
        return kt.Stream(x, SIZE, KERNEL).update(KEY, x).update(KEY, x).finish(KEY)[0]

    assert jax.eval_shape(select_points, reference.draw_normal(100, 2)).shape == (SIZE, 2)


def test_stream_of_unknown_format_is_rejected(tmp_path):
    path = tmp_path / "stream.eqx"
    stream = eqx.tree_at(lambda stream: stream.format, update_stream([X[:99]]), jnp.int32(7))
    eqx.tree_serialise_leaves(path, stream)
    with pytest.raises(ValueError, match="format 7"):
        kt.load(path, like=make_empty_stream())
    stream = eqx.tree_deserialise_leaves(path, make_empty_stream())
    for call in (lambda: stream.finish(KEY), lambda: stream.update(KEY, X[:5])):
        with pytest.raises(ValueError, match="not saved in format"):
            call()


def test_coreset_of_streamed_chains_takes_from_stacked_output():
    # There are as many chains as coordinates, so shapes alone do not identify the axes.
    draws = X[:1000]
    steps = draws.reshape(500, 2, 2)
    with pytest.raises(ValueError, match="sample_ndim=2"):
        kt.Stream(steps[:50], SIZE, KERNEL)
    stream = kt.Stream(steps[:50], SIZE, KERNEL, sample_ndim=2)
    points, coreset = stream.update(KEY, steps[:-1]).update(KEY, steps[-1]).finish(KEY)
    assert points.shape == (SIZE, 2)
    for variant in (coreset, dataclasses.replace(coreset, draws=None)):
        np.testing.assert_array_equal(variant.take(steps), points)
        np.testing.assert_array_equal(variant.take(draws[:, :, None])[..., 0], points)
        np.testing.assert_array_equal(variant.take({"lp": steps[..., 0]})["lp"], points[:, 0])
    np.testing.assert_array_equal(
        kt.reweight(steps, coreset).weights, kt.reweight(draws, coreset).weights
    )


@pytest.mark.slow
def test_log_weights_within_batches_share_one_scale():
    x = reference.draw_normal(6000, 2)
    x = x[np.argsort(x[:, 0])]
    batches = [{"x": part, ".log_weight": part[:, 0] - 5000} for part in np.split(x, 6)]
    points, _ = update_stream(batches, kt.Stream(batches[3], SIZE, KERNEL)).finish(KEY)
    expected_mean = np.average(x[:, 0], weights=np.exp(x[:, 0]))
    assert points["x"][:, 0].mean() == pytest.approx(expected_mean, abs=0.03)
    np.testing.assert_allclose(points[".log_weight"], -np.log(SIZE), rtol=1e-6)


@pytest.mark.slow
def test_stream_reads_weights_named_at_construction():
    x = reference.draw_normal(1000, 2)
    batch = {"x": x, "w": np.exp(x[:, 0])}
    with pytest.raises(ValueError, match='weights="w"'):
        kt.Stream(batch, SIZE, KERNEL).update(KEY, batch, weights="w")
    points, _ = kt.Stream(batch, SIZE, KERNEL, weights="w").update(KEY, batch).finish(KEY)
    assert points["x"][:, 0].mean() == pytest.approx(np.average(x[:, 0], 0, batch["w"]), abs=0.03)
    np.testing.assert_allclose(points["w"], 1 / SIZE)


def test_short_stream_checks_its_scores():
    x = reference.draw_normal(1000, 2)
    with pytest.raises(ValueError, match="sign is wrong"):
        kt.Stream(x, SIZE, KERNEL).update(KEY, x, scores=x).finish(KEY)
    with pytest.raises(ValueError, match="hard edge"):
        kt.Stream(x, SIZE, KERNEL).update(KEY, abs(x), scores=-abs(x)).finish(KEY)


def test_stream_with_weights_and_scores_skips_invalid_rows_and_requires_both_again():
    x = reference.draw_normal(1000, 2)
    x[:5] = np.nan
    weights = np.exp(np.nan_to_num(x[:, 0]) / 4) * (np.arange(1000) >= 5)
    stream = kt.Stream(x[5:], SIZE, KERNEL).update(KEY, x, weights=weights, scores=-x)
    points, coreset = stream.finish(KEY)
    assert np.isfinite(points).all()
    with pytest.raises(ValueError, match="as scores="):
        kt.report(x, coreset, weights=weights)
    with pytest.raises(ValueError, match="as weights="):
        kt.report(x, coreset, scores=-x)


def test_stream_of_wide_draws_has_bounded_state():
    pilot = jax.ShapeDtypeStruct((8, 100_000), np.float32)
    stream = jax.eval_shape(lambda x: kt.Stream(x, 20, KERNEL, sample_ndim=1), pilot)
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(stream)) < 7e8


@pytest.mark.slow
def test_stream_merges_short_buffers_of_very_wide_draws():
    batch = np.random.default_rng(0).normal(size=(4, 70_000)).astype(np.float32)
    stream = kt.Stream(batch, 3, sample_ndim=1)
    updated = jax.eval_shape(lambda x: jax.tree.leaves(stream.update(jax.random.key(0), x)), batch)
    assert [leaf.shape for leaf in updated] == [np.shape(leaf) for leaf in jax.tree.leaves(stream)]
