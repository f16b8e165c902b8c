"""Weights, chains and names in a container mean the same to every function."""

import anesthetic
import blackjax
import emcee
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
import xarray as xr
from canonical import MANUAL_SAMPLE
from canonical import MANUAL_SIZE as SIZE

import jax_kt as kt

KEY = jax.random.key(0)
X = MANUAL_SAMPLE * [[1, 100]]
COLUMNS = {"a": X[:, 0], "b": X[:, 1]}
FRAME = pd.DataFrame(COLUMNS)
LOG_WEIGHTS = X[:, 0]
WEIGHTS = np.exp(LOG_WEIGHTS)
STANDARD = kt.StandardThinning()


@pytest.fixture(scope="module")
def weighted_coreset():
    coreset = kt.thin(KEY, X, SIZE, weights=WEIGHTS)
    assert coreset.take(X)[:, 0].mean() == pytest.approx(1, abs=0.1)
    return coreset


# Each container, the options that it needs, and a function that reads its weights.
WEIGHTED_CONTAINERS = {
    "R's posterior": (
        FRAME.assign(**{".log_weight": LOG_WEIGHTS - 900}),
        {},
        lambda points: np.exp(points[".log_weight"]),
    ),
    "polars": (
        pl.DataFrame(COLUMNS | {".log_weight": LOG_WEIGHTS}),
        {},
        lambda points: points[".log_weight"].exp(),
    ),
    "dict": (
        COLUMNS | {".log_weight": LOG_WEIGHTS},
        {},
        lambda points: np.exp(points[".log_weight"]),
    ),
    "anesthetic": (
        anesthetic.Samples(
            X, columns=["a", "b"], weights=WEIGHTS, labels=["$a$", "$b$"], logL=LOG_WEIGHTS
        ),
        {},
        lambda points: points.get_weights(),
    ),
    "SMC state": (blackjax.smc.base.SMCState(X, WEIGHTS, {}), {}, lambda points: points.weights),
    "named": (FRAME.assign(w=WEIGHTS), {"weights": "w"}, lambda points: points["w"]),
    "named logs": (
        FRAME.assign(log_weight=LOG_WEIGHTS),
        {"weights": "log_weight"},
        lambda points: np.exp(points["log_weight"]),
    ),
    "xarray": (
        xr.Dataset(
            {
                name: (("chain", "draw"), values.reshape(4, -1))
                for name, values in (COLUMNS | {"w": WEIGHTS}).items()
            }
        ),
        {"weights": "w"},
        lambda points: points["w"],
    ),
    "passed as an array": (
        FRAME.assign(Weight=WEIGHTS),
        {"weights": WEIGHTS, "variables": ["a", "b"]},
        lambda points: points["Weight"],
    ),
}


@pytest.mark.parametrize("name", WEIGHTED_CONTAINERS)
def test_weights_in_container_are_used_and_are_replaced_in_take(name, weighted_coreset):
    samples, options, get_weights = WEIGHTED_CONTAINERS[name]
    coreset = kt.thin(KEY, samples, SIZE, **options)
    np.testing.assert_array_equal(coreset.indices, weighted_coreset.indices)
    points = coreset.take(samples)
    assert type(points) is type(samples)
    np.testing.assert_allclose(get_weights(points), 1 / SIZE, rtol=1e-6)
    if name != "passed as an array":
        expected = kt.mmd(X, weighted_coreset.take(X), weighted_coreset.kernel, x_weights=WEIGHTS)
        assert kt.mmd(samples, points, coreset.kernel) == pytest.approx(float(expected), rel=1e-3)
    reweighted = kt.reweight(samples, coreset)
    expected_weights = kt.reweight(X, weighted_coreset).weights
    np.testing.assert_allclose(reweighted.weights, expected_weights, atol=1e-5)
    taken_weights = np.ravel(get_weights(reweighted.take(samples)))
    np.testing.assert_allclose(taken_weights, reweighted.weights, atol=1e-7)


def test_unequal_weights_persist_in_netcdf(tmp_path):
    data = xr.Dataset({"x": (("chain", "draw", "k"), X.reshape(4, -1, 2))})
    coreset = kt.thin(KEY, data, SIZE)
    assert "coreset_weight" not in coreset.take(data).coords
    reweighted = kt.reweight(data, coreset)
    reweighted.take(data).to_netcdf(tmp_path / "points.nc")
    points = xr.load_dataset(tmp_path / "points.nc")
    np.testing.assert_array_equal(points["coreset_weight"][0], reweighted.weights)
    expected = kt.mmd(X, reweighted.take(X), reweighted.kernel, y_weights=reweighted.weights)
    assert kt.mmd(data, points, reweighted.kernel) == pytest.approx(float(expected), rel=1e-4)


def test_take_preserves_weight_columns_that_thin_did_not_use():
    frame = FRAME.assign(**{".log_weight": LOG_WEIGHTS, "weight": 70 + X[:, 1]})
    unweighted = kt.thin(KEY, FRAME, SIZE, method=STANDARD)
    pd.testing.assert_frame_equal(unweighted.take(frame), frame.iloc[unweighted.indices])
    coreset = kt.thin(KEY, frame, SIZE, method=STANDARD, variables=["a", "b"])
    np.testing.assert_array_equal(
        coreset.take(frame)["weight"], frame["weight"][np.asarray(coreset.indices)]
    )


# The shapes are those of test_stages.py, whose programs these calls share.
DRAWS = reference.draw_normal(600, 3)
KERNEL = kt.Gaussian(1.5)
CALLS = {
    "thin": lambda x, **options: kt.thin(KEY, x, SIZE, method=STANDARD, **options).kernel.bandwidth,
    "median_heuristic": kt.median_heuristic,
    "mmd": lambda x, **options: kt.mmd(x, x, KERNEL, **options),
    "ksd": lambda x, **options: kt.ksd(x, x, kt.IMQ(), **options),
    "fit_kernel": lambda x, **options: (
        kt.fit_kernel(None, x, np.sin(DRAWS[:, 0]), steps=2, **options).bandwidth
    ),
    "kernel_halve": lambda x, **options: kt.kernel_halve(KEY, x, KERNEL, **options),
    "kt_split": lambda x, **options: kt.kt_split(KEY, x, KERNEL, 75, delta=1e-6, **options),
    "kt_swap": lambda x, **options: kt.kt_swap(x, KERNEL, np.arange(60), **options),
    "walk": lambda x, **options: kt.self_balancing_walk(KEY, x, 1e5, **options),
    "two_sample_test": lambda x, **options: (
        kt.two_sample_test(KEY, x, x, independent=True, **options).p_value
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_every_function_reads_frames_and_chains_alike(name):
    call = CALLS[name]
    chains = DRAWS.reshape(150, 4, 3)
    frame = pd.DataFrame(DRAWS, columns=["a", "b", "c"]).assign(WEIGHTS=1.0, run="a")
    for ambiguous in (chains, {"a": chains[..., 0], "b": chains[..., 1]}):
        with pytest.raises(ValueError, match=r"150 x 4.*sample_ndim=2"):
            call(ambiguous)
    with pytest.raises(ValueError, match=r'weights="WEIGHTS".*variables='):
        call(frame)
    expected = call(DRAWS)
    np.testing.assert_allclose(call(frame, variables=["a", "b", "c"]), expected, rtol=1e-5)
    # The candidate that kt_swap takes from standard thinning depends on the number of chains.
    if name != "kt_swap":
        np.testing.assert_allclose(call(chains, sample_ndim=2), expected, rtol=1e-5)


def test_emcee_chains_are_thinned_as_draws():
    sampler = emcee.EnsembleSampler(8, 3, lambda x: -0.5 * (x**2).sum(axis=1), vectorize=True)
    sampler.run_mcmc(reference.draw_normal(8, 3), 200)
    chain = sampler.get_chain()
    with pytest.raises(ValueError, match="sample_ndim=2"):
        kt.thin(KEY, chain, 40)
    coreset = kt.thin(KEY, chain, 40, method=STANDARD, sample_ndim=2)
    np.testing.assert_array_equal(
        coreset.take(chain), sampler.get_chain(flat=True)[coreset.indices]
    )


@pytest.mark.slow
@pytest.mark.parametrize("grid", [(2000, 32), (100, 1024), (500, 4), (4, 1000), (1000, 50)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_standard_thinning_visits_all_chains_in_either_order(grid, is_weighted):
    options = {"weights": np.ones(grid) if is_weighted else None, "kernel": kt.Gaussian()}
    indices = kt.thin(KEY, np.zeros(grid), 100, method=STANDARD, sample_ndim=2, **options).indices
    assert len(set(indices.tolist())) == 100
    # Sums of weights round, so an index at the end of one row may fall into the next.
    for axis_indices in np.unravel_index(indices, grid):
        assert len(set(axis_indices)) >= min(100 - 10 * is_weighted, *grid)


@pytest.mark.slow
def test_coreset_and_its_kernel_match_variables_by_name():
    coreset = kt.thin(KEY, FRAME, SIZE)
    other = FRAME[["b", "a"]].assign(extra=1e6 * X[::-1, 0], run="a")
    assert coreset.variables == ["a", "b"]
    points = coreset.take(other)
    kernel = coreset.kernel
    scores = -FRAME.iloc[coreset.indices] / [1, 1e4]
    calls = [
        lambda x, _: kt.reweight(x, coreset).weights,
        lambda x, _: kt.report(x, coreset).mean,
        lambda x, y: kt.mmd(x, y, kernel),
        lambda _, y: kt.ksd(y, scores, kernel),
        lambda x, _: kt.thin(KEY, x, SIZE, kernel=kernel).indices,
        lambda _, y: kt.fit_kernel(kernel, y, np.sin(y["a"])).bandwidth,
    ]
    for call in calls:
        np.testing.assert_array_equal(call(other, points), call(FRAME, coreset.take(FRAME)))
    with pytest.raises(ValueError, match="no counterpart: 'b'"):
        kt.report(FRAME[["a"]], coreset)
    with pytest.raises(ValueError, match="no counterpart: 'extra'"):
        kt.mmd(FRAME, FRAME.assign(extra=0), kt.Gaussian())


@pytest.mark.slow
def test_variables_selects_columns_by_prefix():
    frame = pd.DataFrame({"theta.1": X[:, 0], "junk": np.nan, "theta.2": X[:, 1]})
    coreset = kt.thin(KEY, frame, SIZE, variables="theta")
    np.testing.assert_array_equal(coreset.indices, kt.thin(KEY, X, SIZE).indices)
    assert kt.report(frame, coreset).names == ["theta.1", "theta.2"]
    with pytest.raises(ValueError, match=r"variables names 'mu'.*'junk'"):
        kt.thin(KEY, frame, SIZE, variables=["mu"])


@pytest.mark.parametrize(
    "build", [dict, pd.DataFrame, pl.DataFrame, lambda columns: pd.DataFrame(columns).to_xarray()]
)
def test_thin_excludes_only_sampler_columns(build):
    samples = build(
        {"mu": X[:, 0], "sigma_log__": X[:, 1], "lp__": LOG_WEIGHTS, "treedepth__": LOG_WEIGHTS}
    )
    assert kt.thin(KEY, samples, SIZE, method=STANDARD).variables == ["mu", "sigma_log__"]


def test_stein_methods_and_kernels_require_scores():
    stein = kt.Stein(kt.IMQ())
    for call in (
        lambda: kt.thin(KEY, X, SIZE, method=kt.CompressPP(thin=kt.SteinThinning())),
        lambda: kt.thin(KEY, X, SIZE, method=kt.Compress(halve=kt.SteinThinning())),
        lambda: kt.thin(KEY, X, SIZE, method=kt.KernelThinning(stein)),
        lambda: kt.thin(KEY, X, SIZE, kernel=stein + kt.IMQ()),
        lambda: kt.Stream(X, SIZE, stein),
        lambda: kt.kernel_halve(KEY, X, stein),
        lambda: kt.two_sample_test(KEY, X, X, kernel=stein),
    ):
        with pytest.raises(ValueError, match=r"[sS]cores"):
            call()


def test_resource_limits_use_device_of_data():
    default_devices = []

    class DeviceRecorder(kt.Herding):
        def check_scale(self, draws, size):
            default_devices.append(jax.device_put(0).device)
            super().check_scale(10**8, size)

    with pytest.raises(ValueError, match="limit on a CPU"):
        kt.thin(KEY, jax.device_put(X, jax.devices("cpu")[2]), SIZE, method=DeviceRecorder())
    assert default_devices == [jax.devices("cpu")[2]]


def test_kernel_order_of_variables_takes_precedence():
    coreset = kt.thin(KEY, FRAME, SIZE)
    repeated = kt.thin(KEY, FRAME, SIZE, kernel=coreset.kernel, variables=["b", "a"])
    np.testing.assert_array_equal(repeated.indices, coreset.indices)
    swapped = kt.thin(KEY, FRAME[["b", "a"]], SIZE).kernel
    reweighted = kt.reweight(FRAME, coreset, kernel=swapped)
    expected = kt.reweight(FRAME, coreset, kernel=coreset.kernel)
    np.testing.assert_allclose(reweighted.weights, expected.weights, atol=2e-3)
    with pytest.raises(ValueError, match="scores need their names"):
        kt.thin(KEY, FRAME, SIZE, variables=["b", "a"], scores=-X / [[1, 1e4]])


@pytest.mark.slow
def test_reweight_to_new_weights_changes_target_of_estimate():
    weights = np.exp(LOG_WEIGHTS / 2)
    coreset = kt.reweight(X, kt.thin(KEY, X, SIZE), weights=weights)
    actual = kt.estimate(X, coreset, coreset.take(LOG_WEIGHTS)).mean.value
    assert actual == pytest.approx(np.average(LOG_WEIGHTS, weights=weights), abs=0.01)


def test_weights_passed_as_a_column_are_replaced_in_take():
    frame = FRAME.assign(w=WEIGHTS)
    coreset = kt.thin(KEY, FRAME, SIZE, weights=frame["w"], method=STANDARD)
    np.testing.assert_allclose(coreset.take(frame)["w"], 1 / SIZE)
