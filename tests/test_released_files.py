"""Files that released versions saved load with the values that those versions computed."""

import gzip
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from file_format_1 import generate

import jax_kt as kt
from jax_kt._kernels.default.kernel import DefaultKernel

KEY = jax.random.key(0)
DIRECTORY = Path(generate.__file__).parent
EXPECTED = dict(np.load(DIRECTORY / "expected.npz"))
SAMPLES = EXPECTED["samples"]
DRAWS = EXPECTED["draws"]
CORESET_NAMES = sorted(key.removesuffix(".indices") for key in EXPECTED if ".indices" in key)
STREAM_NAMES = sorted(key.removesuffix(".occupied") for key in EXPECTED if ".occupied" in key)
KERNEL_TEMPLATES = {
    "user_class": generate.Linear(jnp.array(1.0)) + kt.Gaussian(),
    "user_function": generate.compute_cauchy_kernel,
    "stein_kernel": kt.Stein(kt.IMQ()),
}


def load_coreset(name):
    return kt.load(DIRECTORY / f"{name}.kt", like=KERNEL_TEMPLATES.get(name))


def assert_gram_matches(kernel, points, expected):
    tolerances = {"rtol": 1e-5, "atol": 1e-6 * np.abs(expected).max()}
    if isinstance(kernel, DefaultKernel):
        # A call is a tile of one pair, and takes as long as a tile of all pairs.
        features = kernel.compute_features(points)
        actual = kernel.compute_tile(features, features.T, exact=True)
        np.testing.assert_allclose(kernel(points[0], points[1]), expected[0, 1], **tolerances)
    else:
        actual = generate.compute_gram(kernel, points)
    np.testing.assert_allclose(actual, expected, **tolerances)


@pytest.fixture
def load_compressed(tmp_path):
    def load_file(path, like=None):
        (tmp_path / "decompressed").write_bytes(gzip.decompress(path.read_bytes()))
        return kt.load(tmp_path / "decompressed", like)

    return load_file


@pytest.mark.parametrize("name", CORESET_NAMES)
def test_coreset_has_released_values(name, tmp_path):
    coreset = load_coreset(name)
    for field in ("indices", "weights", "input_weights", "scores", "debiased_weights", "focus"):
        np.testing.assert_array_equal(getattr(coreset, field), EXPECTED.get(f"{name}.{field}"))
    assert coreset.variables == EXPECTED[f"{name}.variables"].tolist()
    kernel = coreset.kernel
    if name == "batched":
        kernel = jax.tree.map(lambda leaf: leaf[1], kernel)
    assert_gram_matches(kernel, EXPECTED[f"{name}.points"], EXPECTED[f"{name}.gram"])
    kt.save(tmp_path / "saved.kt", coreset)
    assert eqx.tree_equal(kt.load(tmp_path / "saved.kt", like=coreset), coreset, typematch=True)


def test_coreset_takes_rows_from_named_containers():
    containers = generate.build_containers(SAMPLES)
    taken = {name: load_coreset(name).take(container) for name, container in containers.items()}
    actual_points = {
        "dict": np.c_[taken["dict"]["mu"], taken["dict"]["nested"]["tau"][0]],
        "frame": taken["frame"][["a", 7]],
        "xarray": taken["xarray"]["theta"][0],
        "chains": taken["chains"],
    }
    for name, points in actual_points.items():
        np.testing.assert_array_equal(points, SAMPLES[EXPECTED[f"{name}.indices"]])
    np.testing.assert_array_equal(taken["frame"]["w"], EXPECTED["frame.weights"])


def test_kernel_keeps_coordinate_labels():
    dataset = generate.build_containers(SAMPLES)["xarray"].sel(school=["Rugby", "Eton"])
    with pytest.raises(ValueError, match="labels"):
        kt.mmd(dataset, dataset, load_coreset("xarray").kernel)


def test_frame_coreset_has_released_mmd():
    coreset = kt.load(DIRECTORY.parent / "coreset_format_1.kt")
    samples = np.random.default_rng(0).normal(size=(300, 2))
    frame = generate.build_containers(samples)["frame"]
    assert coreset.variables == ["a", "7"]
    assert kt.mmd(frame, coreset.take(frame), coreset.kernel) == pytest.approx(1.10553, rel=1e-4)


@pytest.mark.parametrize("name", STREAM_NAMES)
def test_stream_has_released_values(name, load_compressed):
    stream = load_compressed(DIRECTORY / f"{name}.kt.gz")
    levels = jax.tree.map(np.asarray, stream.state.levels)
    np.testing.assert_array_equal(stream.state.occupied, EXPECTED[f"{name}.occupied"])
    np.testing.assert_allclose(levels.weights.sum(1), EXPECTED[f"{name}.level_weight"], rtol=1e-5)
    np.testing.assert_allclose(levels.points.sum(1), EXPECTED[f"{name}.level_point_sum"])
    assert (stream.kernel is None) == (f"{name}.gram" not in EXPECTED)

    template_kernels = [stream.kernel]
    if "given" in name:
        # A program that thins again now passes the current default kernel in its template.
        template_kernels.append(kt.thin(KEY, SAMPLES, 10, method=kt.StandardThinning()).kernel)
    for template_kernel in template_kernels:
        like = kt.Stream(DRAWS[:500], generate.SIZE, template_kernel)
        from_equinox = load_compressed(DIRECTORY / f"{name}.eqx.gz", like)
        assert eqx.tree_equal(from_equinox.state, stream.state)
        assert eqx.tree_equal(from_equinox.origins, stream.origins)
        if stream.kernel is not None:
            assert_gram_matches(from_equinox.kernel, SAMPLES[:4], EXPECTED[f"{name}.gram"])
    if stream.kernel is not None:
        assert_gram_matches(stream.kernel, SAMPLES[:4], EXPECTED[f"{name}.gram"])


@pytest.mark.slow
def test_streams_resume_and_finish(load_compressed):
    draws = np.tile(DRAWS, (2, 1))
    weights = np.where(DRAWS[:, 0] > 0, 24.0, 8.0)
    for name, batch_weights in [("stream_default", None), ("stream_weights", weights)]:
        stream = load_compressed(DIRECTORY / f"{name}.kt.gz")
        points, coreset = stream.update(KEY, DRAWS, weights=batch_weights).finish(KEY)
        np.testing.assert_array_equal(points, coreset.take(draws))
        expected_mean = np.average(DRAWS, axis=0, weights=batch_weights)
        np.testing.assert_allclose(points.mean(axis=0), expected_mean, atol=0.1)


def test_stream_of_dict_finishes(load_compressed):
    samples = np.random.default_rng(0).normal(size=(300, 2))
    points, coreset = load_compressed(DIRECTORY.parent / "stream_format_2.kt.gz").finish(KEY)
    np.testing.assert_array_equal(points["x"], coreset.take(samples))
    np.testing.assert_allclose(points["x"].mean(axis=0), samples.mean(axis=0), atol=0.05)
