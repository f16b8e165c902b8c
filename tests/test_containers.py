"""`thin` accepts the containers that samplers return, and `take` preserves their type."""

import collections
from decimal import Decimal

import arviz as az
import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from input_support import get_matrix, read_input
from jax.sharding import NamedSharding, PartitionSpec

import jax_kt as kt
from jax_kt._input.tabulation import read_aligned_values

KEY = jax.random.key(0)
# One shape throughout, so that little compiles. The columns' scales tell them apart.
CHAINS = np.random.default_rng(0).normal(size=(4, 100, 3)) * np.array([[[1, 10, 100]]])
FLAT = CHAINS.reshape(400, 3)
ROWS = np.arange(39, 400, 40)
COLUMNS = {"mu": FLAT[:, 0], "b": FLAT[:, 1], "a": FLAT[:, 2]}
DICT = {"mu": CHAINS[..., 0], "theta": CHAINS[..., 1:]}
DATASET = xr.Dataset(
    {"mu": (("chain", "draw"), DICT["mu"]), "beta": (("chain", "draw", "town"), DICT["theta"])},
    {"chain": [1, 2, 3, 4], "draw": np.arange(500, 600), "town": ["Ely", "Ayr"]},
    {"sampler": "NUTS"},
)
STATS = xr.Dataset({"lp": DATASET.mu * 2, "diverging": DATASET.mu > 0})
GROUPS = {
    "posterior": DATASET,
    "sample_stats": STATS,
    "log_prior": STATS[["lp"]],
    "prior": DATASET + 1,
    "warmup_posterior": DATASET.isel(draw=slice(30)),
    "observed_data": xr.Dataset({"y": ("town", [3, 5])}, {"town": ["Ely", "Ayr"]}),
}


def make_tree(**groups):
    return xr.DataTree.from_dict(groups)


def make_arviz_data(**groups):
    return az.InferenceData(**groups) if az.__version__.startswith("0.") else make_tree(**groups)


def thin_evenly(samples, **options):
    return kt.thin(KEY, samples, 10, method=kt.StandardThinning(), **options)


def read_table(samples, sample_ndim=None):
    return read_input(samples, sample_ndim=sample_ndim).table


def read_with_scores(samples, scores, **options):
    sample = read_input(samples, scores=scores, **options)
    return np.hstack([get_matrix(sample.table), get_matrix(sample.scores)])


CONTAINERS = {
    "chains": (CHAINS, 2),
    "chains on a device": (jax.device_put(CHAINS, jax.devices()[0]), 2),
    "nested lists": (CHAINS.tolist(), 2),
    "dict of chains": (DICT, 2),
    "pandas": (pd.DataFrame(COLUMNS), None),
    "pandas without names": (pd.DataFrame(FLAT), None),
    "polars": (pl.DataFrame(COLUMNS), None),
    "polars arrays": (pl.DataFrame({"x": FLAT}), None),
    "series in a tuple": ((pd.Series(FLAT[:, 0]), pl.Series(FLAT[:, 1]), FLAT[:, 2]), None),
    "dataset": (DATASET, None),
    "transposed dataset": (DATASET.transpose("town", "draw", "chain"), 2),
    "stacked dataset": (DATASET.stack(sample=("chain", "draw")), None),
    "data array": (xr.DataArray(CHAINS, dims=("chain", "draw", "k")), None),
    "data array without names": (xr.DataArray(FLAT), None),
    "arviz": (make_arviz_data(**GROUPS), None),
    "tree": (make_tree(**GROUPS), None),
    "group of a tree": (make_tree(**GROUPS)["posterior"], None),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_is_the_same_sample(name):
    samples, sample_ndim = CONTAINERS[name]
    coreset = thin_evenly(samples, sample_ndim=sample_ndim)
    plain = thin_evenly(FLAT)
    points = coreset.take(samples)
    assert type(points) is type(samples)
    np.testing.assert_allclose(get_matrix(read_table(points)), FLAT[ROWS], rtol=1e-6)
    np.testing.assert_allclose(coreset.kernel.bandwidth, plain.kernel.bandwidth, rtol=2e-3)
    expected = kt.mmd(FLAT, FLAT[ROWS], plain.kernel)
    np.testing.assert_allclose(kt.mmd(samples, points, coreset.kernel), expected, rtol=5e-3)


def test_chains_are_taken_in_either_layout_under_jit_and_from_shards():
    coreset = thin_evenly(CHAINS, sample_ndim=2)
    assert (coreset.draws, coreset.sample_shape) == (400, (4, 100))
    np.testing.assert_array_equal(coreset.take(np.arange(400)), ROWS)
    np.testing.assert_array_equal(coreset.take(np.arange(400).reshape(4, 100)), ROWS)
    np.testing.assert_allclose(jax.jit(kt.Coreset.take)(coreset, CHAINS), FLAT[ROWS], rtol=1e-6)
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    for spec in (PartitionSpec("x"), PartitionSpec(None, "x")):
        sharded = jax.device_put(CHAINS, NamedSharding(mesh, spec))
        np.testing.assert_allclose(coreset.take(sharded), FLAT[ROWS], rtol=1e-6)
        np.testing.assert_allclose(read_table(sharded, sample_ndim=2).leaves[0], FLAT, rtol=1e-6)


@pytest.mark.parametrize(
    "shape", [(4, 1000), (1, 1000, 3), (2000, 32, 3), (20, 28, 28), (10, 1000, 8), (64, 500, 2)]
)
def test_chains_are_never_mistaken_for_draws(shape):
    with pytest.raises(ValueError, match="sample_ndim=2"):
        thin_evenly(np.zeros(shape))
    assert read_table(np.zeros(shape), sample_ndim=1).draws == shape[0]


@pytest.mark.parametrize("shape", [(100, 768), (10_000, 50), (4, 10), (5,)])
def test_ordinary_shapes_are_not_mistaken_for_chains(shape):
    assert read_table(np.zeros(shape), sample_ndim=None).draws == shape[0]


def test_thin_accepts_blackjax_positions_and_gradients():
    Position = collections.namedtuple("Position", ["scale", "loc"])
    mala = blackjax.mala(lambda p: -(p.scale**2 + jnp.sum(p.loc**2)) / 2, 0.5)

    def run_chain(key):
        def take_step(state, key):
            return (mala.step(key, state)[0],) * 2

        start = mala.init(Position(jnp.zeros(()), jnp.zeros(2)))
        return jax.lax.scan(take_step, start, jax.random.split(key, 100))[1]

    states = jax.jit(jax.vmap(run_chain))(jax.random.split(KEY, 4))
    taken = thin_evenly(states.position, sample_ndim=2).take(states)
    assert type(taken) is type(states) and isinstance(taken.position, Position)
    np.testing.assert_array_equal(taken.position.loc, states.position.loc.reshape(400, 2)[ROWS])
    scored = read_with_scores(states.position, states.logdensity_grad, sample_ndim=2)
    np.testing.assert_allclose(scored[:, 3:], -scored[:, :3], rtol=1e-6)


@pytest.mark.slow
def test_thin_accepts_numpyro_samples_with_and_without_chains():
    def sample_prior():
        numpyro.sample("theta", numpyro.distributions.Normal().expand([2]))
        numpyro.sample("mu", numpyro.distributions.Normal())

    options = {"num_chains": 4, "chain_method": "vectorized", "progress_bar": False}
    sampler = numpyro.infer.HMC(sample_prior, num_steps=2, step_size=0.7, trajectory_length=None)
    mcmc = numpyro.infer.MCMC(sampler, num_warmup=0, num_samples=100, **options)
    with jax.numpy_rank_promotion("allow"):
        mcmc.run(KEY)
    flat = mcmc.get_samples()
    grouped = mcmc.get_samples(group_by_chain=True)
    with pytest.raises(ValueError, match="4 x 100, which look like chains"):
        thin_evenly(grouped)
    with pytest.raises(TypeError, match="of type MCMC"):
        thin_evenly(mcmc)
    for points in thin_evenly(flat).take(flat), thin_evenly(grouped, sample_ndim=2).take(grouped):
        np.testing.assert_array_equal(points["theta"], flat["theta"][ROWS])


@pytest.mark.parametrize("build", [make_arviz_data, make_tree])
def test_take_aligns_groups_and_records_source_draws(build):
    data = build(**GROUPS)
    taken = thin_evenly(data).take(data)
    posterior = taken["posterior"]
    assert dict(posterior.sizes) == {"chain": 1, "draw": 10, "town": 2}
    assert posterior.attrs == DATASET.attrs and list(posterior["town"]) == ["Ely", "Ayr"]
    np.testing.assert_array_equal(posterior["source_chain"], 1 + ROWS // 100)
    np.testing.assert_array_equal(posterior["source_draw"], 500 + ROWS % 100)
    np.testing.assert_array_equal(
        taken["sample_stats"]["diverging"], posterior["mu"] > 0, strict=True
    )
    np.testing.assert_array_equal(taken["log_prior"]["lp"], 2 * posterior["mu"])
    for name in ("prior", "warmup_posterior", "observed_data"):
        assert all(taken[name][key].equals(array) for key, array in GROUPS[name].items())
    assert data["posterior"]["beta"].identical(DATASET.beta)


def test_arviz_summarises_a_coreset():
    data = make_arviz_data(**GROUPS)
    summary = az.summary(thin_evenly(data).take(data), round_to="none")
    assert list(summary.index) == read_table(data).labels == ["mu", "beta[Ely]", "beta[Ayr]"]
    np.testing.assert_allclose(summary["mean"], FLAT[ROWS].mean(axis=0))


def test_groups_are_aligned_by_label_when_only_the_posterior_lost_its_burn_in():
    data = make_arviz_data(posterior=DATASET.isel(draw=slice(50, None)), sample_stats=STATS)
    taken = kt.Coreset(np.array([3, 170]), np.ones(2), kt.Gaussian(), 200, (4, 50)).take(data)
    np.testing.assert_array_equal(
        taken["sample_stats"]["lp"], 2 * DICT["mu"][[0, 3], [53, 70]][None]
    )
    retaken = kt.Coreset(np.array([1]), np.ones(1), kt.Gaussian(), 2, (1, 2)).take(taken)[
        "posterior"
    ]
    assert (retaken["source_chain"].item(), retaken["source_draw"].item()) == (4, 570)


def test_take_preserves_constant_and_sampler_variables_in_dataset():
    data = DATASET.assign(lp__=STATS.lp, size=("town", [3, 5]), tau_log__=STATS.lp)
    assert read_table(data).labels == ["mu", "beta[Ely]", "beta[Ayr]", "tau_log__"]
    taken = thin_evenly(DATASET).take(data)
    assert taken["size"].identical(data["size"]) and taken.lp__.shape == (1, 10)


@pytest.mark.parametrize("library", [pd, pl])
def test_sampler_columns_are_not_selected_but_are_taken(library):
    extras = {"lp__": np.full(400, np.nan), "divergent__": np.arange(400, dtype=np.int8)}
    frame = library.DataFrame(
        extras | COLUMNS | {"chain": np.arange(400) // 100, "draw": range(400)}
    )
    coreset = thin_evenly(frame)
    np.testing.assert_array_equal(coreset.kernel.bandwidth, thin_evenly(FLAT).kernel.bandwidth)
    taken = coreset.take(frame)
    assert list(taken.columns) == list(frame.columns) and list(taken.dtypes) == list(frame.dtypes)
    np.testing.assert_array_equal(taken["draw"], ROWS)


def test_pandas_keeps_its_index_and_dtypes():
    frame = pd.DataFrame(COLUMNS, index=[f"r{i}" for i in range(400)])
    frame = frame.astype({"mu": "Float64", "b": "float16"}).assign(a=pd.array(range(400), "Int16"))
    coreset = thin_evenly(frame)
    frame = frame.assign(kind=pd.Categorical(["p", "q"] * 200))
    pd.testing.assert_frame_equal(coreset.take(frame), frame.iloc[ROWS])
    pd.testing.assert_series_equal(coreset.take(frame["kind"]), frame["kind"].iloc[ROWS])


def test_decimals_and_booleans_are_numbers():
    frame = pl.DataFrame({"price": [Decimal("1.25"), Decimal("2.5")], "sold": [True, False]})
    np.testing.assert_array_equal(get_matrix(read_table(frame)), [[1.25, 1], [2.5, 0]])


def test_mmd_matches_columns_by_name_and_a_lone_array_by_position():
    frame = pd.DataFrame(COLUMNS)
    kernel = thin_evenly(FLAT).kernel
    expected = kt.mmd(FLAT, FLAT[ROWS], kernel)
    points = frame.iloc[ROWS][["a", "mu", "b"]]
    as_dict = {name: column[ROWS] for name, column in COLUMNS.items()}
    for x, y in [(frame, points), (frame, as_dict), (frame, FLAT[ROWS]), (FLAT, frame.iloc[ROWS])]:
        assert kt.mmd(x, y, kernel) == expected


@pytest.mark.parametrize(
    "samples, scores",
    [
        (pd.DataFrame(COLUMNS), pl.DataFrame(COLUMNS).select("a", "mu", "b")),
        (pd.DataFrame(COLUMNS), FLAT),
        (pl.DataFrame(COLUMNS), COLUMNS),
        (DATASET, DATASET[["beta", "mu"]].transpose("town", "draw", "chain")),
        (DATASET, {"beta": DICT["theta"], "mu": FLAT[:, 0]}),
    ],
)
def test_scores_are_matched_to_their_variables(samples, scores):
    np.testing.assert_array_equal(read_with_scores(samples, scores), np.hstack([FLAT, FLAT]))


@pytest.mark.parametrize(
    "weights", [DICT["mu"], FLAT[:, 0], DATASET.mu.T, pd.Series(FLAT[:, 0], name="w__")]
)
def test_weights_may_have_either_layout(weights):
    np.testing.assert_array_equal(
        get_matrix(read_aligned_values(weights, read_table(DATASET), "w")), FLAT[:, :1]
    )


FRAME = pd.DataFrame(COLUMNS)
# Each call, by a pattern that its error message must match.
VALUE_ERRORS = {
    "sample_ndim must be": lambda: thin_evenly(CHAINS, sample_ndim=3),
    r"sample_ndim is 2, but samples has shape \(400,\)": lambda: thin_evenly(
        FLAT[:, 0], sample_ndim=2
    ),
    "has one axis of draws": lambda: thin_evenly(FRAME, sample_ndim=2),
    "has 4 x 100.*has 2 x 200": lambda: thin_evenly(
        (CHAINS, CHAINS.reshape(2, 200, 3)), sample_ndim=2
    ),
    "look like chains by draws": lambda: thin_evenly(xr.DataArray(CHAINS)),
    "list of 4 entries": lambda: thin_evenly(list(CHAINS)),
    "list of 2 entries": lambda: thin_evenly([FRAME, FRAME]),
    "list of 3 entries": lambda: thin_evenly([{"mu": [0.0, 1.0] * 50}] * 3),
    r"samples\['k'\].*row 1": lambda: thin_evenly(pl.DataFrame({"k": [True, None] * 5})),
    r"samples\['n'\].*row 2": lambda: thin_evenly(
        pd.DataFrame({"n": [1, 2, None] * 5}, dtype="Int64")
    ),
    "no posterior group": lambda: thin_evenly(make_arviz_data(prior=DATASET)),
    "not clear which count draws": lambda: thin_evenly(DATASET.rename(draw="step")),
    "from 4 x 100 draws, not 100 x 4": lambda: thin_evenly(DATASET).take(
        DATASET.rename(chain="draw", draw="chain")
    ),
    "from 400 draws, not 10": lambda: thin_evenly(FRAME).take(FRAME[:10]),
    "group log_likelihood has 50": lambda: thin_evenly(DATASET).take(
        make_arviz_data(posterior=DATASET, log_likelihood=STATS.isel(draw=slice(50)))
    ),
    "no counterpart: 'a', 'c'": lambda: kt.mmd(
        FRAME, FRAME.rename(columns={"a": "c"}), kt.Gaussian()
    ),
    "no counterpart: 'b'": lambda: read_with_scores(FRAME, FRAME[["mu", "a"]]),
    "structure of the samples": lambda: read_with_scores(COLUMNS, FLAT),
    r"labels of scores\['beta'\]": lambda: read_with_scores(DATASET, DATASET.sortby("town")),
    "w has 100 rows, but there are 4 x 100": lambda: read_aligned_values(
        DICT["mu"].T, read_table(DATASET), "w"
    ),
}
TYPE_ERRORS = {
    r"'day'\] is neither numeric nor categorical": lambda: thin_evenly(
        FRAME.assign(run="a", day=pd.Timestamp(0))
    ),
    "lazy frame": lambda: thin_evenly(pl.LazyFrame(COLUMNS)),
    "outside jit": lambda: jax.jit(lambda coreset: coreset.take(FRAME))(thin_evenly(FRAME)),
    "pilot must be an array.*DataFrame": lambda: kt.Stream(FRAME, 10),
    "pilot must be an array.*Dataset": lambda: kt.Stream({"x": DATASET}, 10),
}


@pytest.mark.parametrize("message", VALUE_ERRORS | TYPE_ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises(TypeError if message in TYPE_ERRORS else ValueError, match=message):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()


def test_duplicate_column_names_are_rejected():
    with pytest.raises(ValueError, match="unique column names"):
        thin_evenly(FRAME[["a", "a"]])


def test_take_accepts_dataset_of_jax_arrays():
    data = xr.Dataset({"mu": xr.Variable(("chain", "draw"), jnp.asarray(DICT["mu"]))})
    coreset = kt.thin(KEY, data, 10, method=kt.StandardThinning())
    np.testing.assert_allclose(coreset.take(data)["mu"].values[0], FLAT[ROWS, 0], rtol=1e-6)


@pytest.mark.slow
def test_take_preserves_per_stage_statistics_of_pymc_smc(monkeypatch):
    monkeypatch.setenv("PYTENSOR_FLAGS", "cxx=,mode=FAST_COMPILE")
    import pymc

    with pymc.Model():
        pymc.Normal("y", pymc.Normal("mu"), observed=[1.0, 2.0])
        data = pymc.sample_smc(200, chains=2, cores=1, progressbar=False, random_seed=1)
    taken = thin_evenly(data).take(data)
    np.testing.assert_array_equal(
        taken["posterior"]["mu"][0], data["posterior"]["mu"].values.ravel()[ROWS]
    )
    assert taken["sample_stats"]["beta"].shape == data["sample_stats"]["beta"].shape
