"""Chunks, shards and devices."""

import dask.array
import h5py
import jax
import numpy as np
import pytest
import reference
import xarray as xr
import zarr
from canonical import LONG_SAMPLE_4D
from input_support import read_input
from jax.sharding import AxisType
from path_support import disable_gathering, shard_array, use_smallest_chunks

import jax_kt as kt
from jax_kt._execution import chunked

KEY = jax.random.key(0)
DRAW_COUNT = len(LONG_SAMPLE_4D)
SIZE = 100
# Each quarter lies in a region of its own.
X = (LONG_SAMPLE_4D + np.repeat([0, 1, 2, 3], DRAW_COUNT // 4)[:, None]).astype(np.float32)


def compute_mean_error(samples):
    """The MMD to `X`, for `samples` that hold its rows once or more."""
    kernel = read_input(X).kernel
    errors = []
    for seed in range(3):
        indices = np.asarray(kt.thin(jax.random.key(seed), samples, SIZE).indices)
        assert (np.diff(indices) > 0).all()
        errors.append(kt.mmd(X, X[indices % DRAW_COUNT], kernel))
    return np.mean(errors)


@pytest.fixture(scope="module")
def in_memory_error():
    return compute_mean_error(X)


@pytest.mark.slow
def test_shards_match_one_device(in_memory_error):
    assert compute_mean_error(shard_array(X)) < 1.15 * in_memory_error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("copy_count", "chunk_row_count", "oversampling"),
    [(1, 4096, 8), (2, 9000, 2)],
    ids=["nested", "rough"],
)
def test_memmap_is_thinned_in_chunks(
    copy_count, chunk_row_count, oversampling, in_memory_error, tmp_path, monkeypatch
):
    monkeypatch.setattr(chunked, "CHUNK_SIZE", 8 * chunk_row_count)
    monkeypatch.setattr(chunked, "_ROUGH_OVERSAMPLING", oversampling)
    disable_gathering(monkeypatch)
    np.save(tmp_path / "chain.npy", np.tile(X.astype(float) + 1e9, (copy_count, 1)))
    chain = np.load(tmp_path / "chain.npy", mmap_mode="r+")
    assert compute_mean_error(chain) < 1.15 * in_memory_error
    chain[9001] = np.nan
    with pytest.raises(ValueError, match="row 9001"):
        kt.thin(KEY, chain, SIZE)


@pytest.mark.slow
def test_shards_with_sharded_weights_represent_weighted_sample():
    # The first shard has weight zero, and the weights of the others differ widely.
    weights = np.where(np.arange(DRAW_COUNT) < DRAW_COUNT // 4, 0, np.exp(X[:, 0] / 2))
    indices = np.asarray(kt.thin(KEY, shard_array(X), SIZE, weights=shard_array(weights)).indices)
    assert indices.min() >= DRAW_COUNT // 4
    np.testing.assert_allclose(X[indices].mean(axis=0), np.average(X, 0, weights), atol=0.02)
    expected_variances = np.diag(np.cov(X.T, aweights=weights))
    np.testing.assert_allclose(X[indices].var(axis=0), expected_variances, rtol=0.05)


def test_shards_with_host_weights_represent_weighted_sample():
    weights = np.exp(X[:, 0] / 2)
    coreset = kt.thin(KEY, shard_array(X), SIZE, weights=weights)
    np.testing.assert_allclose(coreset.take(X).mean(axis=0), np.average(X, 0, weights), atol=0.05)


@pytest.mark.slow
def test_thin_gathers_only_summaries_of_shards():
    samples = shard_array(np.zeros((2**20, 4), np.float32))
    text = jax.jit(lambda x: kt.thin(KEY, x, SIZE, throw=False).indices).lower(samples).as_text()
    gathers = [line for line in text.splitlines() if "all_gather" in line]
    assert gathers
    assert not any(str(2**20) in line for line in gathers)


@pytest.mark.parametrize(
    "axis_type", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)]
)
def test_take_mmd_and_validation_accept_shards(axis_type):
    x = X[::25]
    samples = shard_array(x, axis_type=axis_type)
    coreset = kt.thin(KEY, samples, 50, method=kt.StandardThinning())
    points = coreset.take(samples)
    np.testing.assert_array_equal(points, x[np.asarray(coreset.indices)])
    expected = reference.compute_mmd(x, points, 2.0)
    assert kt.mmd(samples, points, kt.Gaussian(2.0)) == pytest.approx(expected, rel=1e-3)
    invalid = np.where(np.arange(DRAW_COUNT) == 7000, np.nan, 0)
    with pytest.raises(ValueError, match="row 7000"):
        kt.thin(KEY, shard_array(invalid, axis_type=axis_type), SIZE)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [jax.P("draws"), jax.P(None, "draws")], ids=str)
def test_mmd_median_heuristic_and_stream_accept_any_sharding(spec):
    x = X[:400]
    samples = shard_array(x, spec)
    kernel = kt.Gaussian(2.0)
    expected = reference.compute_mmd(x, X[-50:], 2.0)
    assert kt.mmd(samples, X[-50:], kernel) == pytest.approx(expected, rel=1e-4)
    assert kt.median_heuristic(samples) == pytest.approx(kt.median_heuristic(x))
    assert kt.Stream(samples, 8, kernel).update(KEY, samples).state.filled == 400


def test_thin_runs_on_device_of_committed_input():
    device = jax.devices("cpu")[2]
    samples = jax.device_put(X[:500], device)
    coreset = kt.thin(KEY, samples, 5)
    for result in (coreset.indices, coreset.weights, coreset.take(samples)):
        assert result.devices() == {device}


@pytest.mark.slow
def test_chunks_skip_long_prefix_of_weight_zero(monkeypatch):
    use_smallest_chunks(monkeypatch)
    weights = np.arange(DRAW_COUNT) >= 0.75 * DRAW_COUNT
    points = kt.thin(KEY, X, SIZE, weights=weights).take(X)
    np.testing.assert_allclose(points.mean(axis=0), X[weights].mean(axis=0), atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["zarr", "h5py", "xarray and dask"])
def test_arrays_on_disk_are_read_in_blocks(library, tmp_path, monkeypatch):
    use_smallest_chunks(monkeypatch)
    for module in ("table", "arrays"):
        monkeypatch.setattr(f"jax_kt._input.{module}.BLOCK", 2**13)
    x = np.r_[X, -X][:-2]
    chains = x.reshape(3, -1, 4)
    read_sizes = []
    with h5py.File(tmp_path / "chains.h5", "w") as file:
        stored = file.create_dataset("x", data=chains)
        if library != "h5py":
            stored = zarr.create_array(tmp_path / "chains", data=chains, chunks=(1, 1000, 4))
        get_item = type(stored).__getitem__

        def record_read(*arguments):
            values = get_item(*arguments)
            read_sizes.append(np.size(values))
            return values

        def record_conversion(array, *_, **__):
            read_sizes.append(array.size)
            return array.compute()

        monkeypatch.setattr(type(stored), "__getitem__", record_read)
        if library == "xarray and dask":
            stored = xr.DataArray(dask.array.from_zarr(stored), dims=("chain", "draw", "k"))
            monkeypatch.setattr(dask.array.Array, "__array__", record_conversion)
        coreset = kt.thin(KEY, stored, SIZE, sample_ndim=2)
        points = np.reshape(np.asarray(coreset.take(stored)), (SIZE, 4))
    assert 0 < max(read_sizes) <= x.size / 4
    np.testing.assert_array_equal(coreset.indices, kt.thin(KEY, x, SIZE).indices)
    np.testing.assert_array_equal(points, coreset.take(x))
