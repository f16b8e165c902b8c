"""Which columns are selected, in the containers and files that samplers produce."""

import io
from decimal import Decimal

import arviz as az
import blackjax
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from input_support import get_matrix, list_labels, make_coreset, read_input

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3))
FRAME = pd.DataFrame(X, columns=list("abc"))
INDICES = np.arange(5, 200, 20)


def read_text(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


SAVED_FRAMES = {
    "saved once": lambda: read_text(FRAME.to_csv()),
    "saved twice": lambda: read_text(read_text(FRAME.to_csv()).to_csv()),
    "row labels": lambda: read_text(FRAME.rename(index="run{}".format).to_csv()),
    "two index levels": lambda: read_text(
        pd.concat([FRAME[:100], FRAME[100:]], keys=[1, 2]).to_csv()
    ),
    "trailing separators": lambda: read_text(FRAME.to_csv(index=False).replace("\n", ",,\n")),
    "polars": lambda: pl.read_csv(io.StringIO(FRAME.to_csv())),
    "reset index": lambda: FRAME.reset_index().reset_index(),
    "reset index of chains": lambda: FRAME.set_axis(np.arange(200) % 50).reset_index(),
    "reset index of resampled rows": lambda: FRAME.set_axis(
        np.arange(200) * 2 // 3 * 5
    ).reset_index(),
    "Stan with spaces": lambda: FRAME.assign(**{" lp__": 1.0, "log_q__ ": 1.0, "ENERGY__": 1.0}),
    "Stan with cleaned names": lambda: FRAME.assign(
        **{"Lp": 1.0, "Accept Stat": 1.0, "energy": 1.0}
    ),
    "Cobaya": lambda: FRAME.assign(
        minuslogpost=1.0, minuslogprior=1.0, minuslogprior__0=1.0, chi2=1.0, chi2__planck=1.0
    ),
}


@pytest.mark.parametrize("name", SAVED_FRAMES)
def test_bookkeeping_columns_are_not_selected_but_are_taken(name):
    frame = SAVED_FRAMES[name]()
    assert list_labels(frame) == ["a", "b", "c"]
    assert make_coreset(frame, INDICES).take(frame).shape == (10, frame.shape[1])


def test_parameters_named_like_bookkeeping_are_selected():
    columns = {"Unnamed: 0": X[:, 0], "index": RNG.integers(3, size=200), "chi2": X[:, 1] ** 2}
    columns |= {"position": X[:, 2], "momentum": X[:, 1]}
    assert list_labels(pd.DataFrame(columns)) == list(columns)


def test_header_shifted_by_comment_sign_is_rejected_with_its_repair():
    text = "# " + FRAME.assign(chi2__planck=1.0).to_csv(sep=" ", index=False)
    frame = read_text(text, sep=r"\s+")
    with pytest.raises(ValueError, match="one column too far right"):
        read_input(frame)
    repaired = frame.iloc[:, :-1].set_axis(frame.columns[1:], axis=1)
    np.testing.assert_allclose(get_matrix(read_input(repaired).table), X)


def test_stan_warm_up_rows_are_rejected_unless_scores_remove_them():
    step_sizes = np.r_[RNG.lognormal(size=60), np.full(140, 0.4)]
    frame = FRAME.assign(stepsize__=step_sizes)
    with pytest.raises(ValueError, match=r"warm-up.*about 60 rows"):
        read_input(frame)
    assert list_labels(frame, scores=-FRAME) == ["a", "b", "c"]
    assert list_labels(frame[60:]) == ["a", "b", "c"]
    jittered = FRAME.assign(stepsize__=RNG.uniform(0.3, 0.5, size=200))
    assert list_labels(jittered) == ["a", "b", "c"]


def simulate_stan_step_sizes(generator, jitter, warm_up_count=150, draw_count=200):
    """One chain's step sizes during and after warm-up, from dual averaging as in Stan."""
    optimum = generator.lognormal(-1, 0.4)
    factors = 1 + jitter * generator.uniform(-1, 1, warm_up_count + draw_count)
    step_sizes = [1.0]
    total_deficit = 0.0
    for step, factor in enumerate(factors[: warm_up_count - 1], 1):
        energy_error = generator.exponential(0.25) * (factor * step_sizes[-1] / optimum) ** 3
        total_deficit += 0.8 - np.exp(-energy_error)
        step_sizes.append(10 * np.exp(-20 * step**0.5 * total_deficit / (step + 10)))
    return factors * np.r_[step_sizes, np.full(draw_count, optimum)]


@pytest.mark.parametrize("jitter", [0.1, 1.0])
@pytest.mark.parametrize("chain_count", [1, 4, 16])
def test_stan_warm_up_rows_are_rejected_with_stepsize_jitter(jitter, chain_count):
    generator = np.random.default_rng(0)
    chains = [
        pd.DataFrame({"stepsize__": simulate_stan_step_sizes(generator, jitter), "mu": 0.0})
        for _ in range(chain_count)
    ]
    with pytest.raises(ValueError, match=r"warm-up.*stepsize_jitter cannot explain"):
        read_input(pd.concat(chains))
    assert list_labels(pd.concat([chain.tail(200) for chain in chains])) == ["mu"]


def test_unnamed_array_with_stan_diagnostics_is_rejected():
    depths = RNG.integers(1, 6, size=200)
    diagnostics = [X[:, 0], RNG.random(200), np.full(200, 0.4), depths, 2**depths - 1, depths > 4]
    draws = np.c_[*diagnostics, 5 - X[:, 0], X].reshape(50, 4, 10)
    with pytest.raises(ValueError, match=r"Pass samples\[\.\.\., 7:\]"):
        read_input(draws, sample_ndim=2)
    np.testing.assert_array_equal(get_matrix(read_input(draws[..., 7:], sample_ndim=2).table), X)
    for other in (RNG.random((200, 10)), RNG.integers(2, size=(200, 10)), np.ones((200, 10))):
        assert read_input(other).table.dimension == 10


@pytest.mark.skipif(not az.__version__.startswith("0."), reason="ArviZ 1 has no to_dataframe")
@pytest.mark.parametrize("is_saved", [False, True])
def test_arviz_data_frame_selects_only_posterior(is_saved):
    chains = X.reshape(2, 100, 3)
    data = az.from_dict(
        posterior={"mu": chains[..., 0], "theta": chains[..., 1:]},
        sample_stats={"lp": chains[..., 0], "diverging": chains[..., 0] > 0},
        log_likelihood={"y": chains},
        posterior_predictive={"y": chains},
    )
    frame = read_text(data.to_dataframe().to_csv()) if is_saved else data.to_dataframe()
    np.testing.assert_allclose(get_matrix(read_input(frame).table), X)
    np.testing.assert_allclose(get_matrix(read_input(frame, variables="posterior").table), X)


def test_variables_selects_top_level_of_multiindex_columns():
    names = [("theta", "a"), ("theta", "b"), ("loss", ""), ("run", "w")]
    frame = pd.DataFrame(np.c_[X, np.exp(X[:, 0])], columns=pd.MultiIndex.from_tuples(names))
    for variables in ("theta", ["theta"], names[:2]):
        table = read_input(frame, variables=variables, weights=("run", "w")).table
        np.testing.assert_array_equal(get_matrix(table), X[:, :2])
    table = read_input(frame, variables=["loss", "theta"]).table
    np.testing.assert_array_equal(get_matrix(table), X[:, [2, 0, 1]])
    taken = make_coreset(frame, INDICES, weights="run").take(frame)
    pd.testing.assert_frame_equal(taken["theta"], frame["theta"].iloc[INDICES])
    np.testing.assert_allclose(taken["run", "w"], 0.1)


def compute_log_density(position):
    return -(position["mu"] ** 2 + jnp.sum(position["theta"] ** 2)) / 2


POSITIONS = {"mu": jnp.asarray(X[:, 0]), "theta": jnp.asarray(X[:, 1:])}
SAMPLERS = {
    "mala": lambda: blackjax.mala(compute_log_density, 0.5),
    "hmc": lambda: blackjax.hmc(compute_log_density, 0.5, jnp.ones(3), 2),
    "ghmc": lambda: blackjax.ghmc(
        compute_log_density, 0.5, {"mu": 1.0, "theta": jnp.ones(2)}, 1, 1
    ),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_blackjax_state_and_info_select_only_position(name):
    sampler = SAMPLERS[name]()
    keys = jax.random.split(KEY, 200)
    with jax.numpy_rank_promotion("allow"):
        states = jax.jit(jax.vmap(sampler.init))(POSITIONS, keys)
        _, info_shapes = jax.eval_shape(jax.vmap(sampler.step), keys, states)
    infos = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), info_shapes)
    for samples in (states, states._asdict(), (states, infos)):
        sample = read_input(samples, scores=states.logdensity_grad)
        np.testing.assert_allclose(get_matrix(sample.table), X, rtol=1e-6)
        np.testing.assert_allclose(get_matrix(sample.scores), -X, rtol=1e-6)
    assert make_coreset(states, INDICES).take(states).logdensity.shape == (10,)


def test_tempered_smc_state_is_weighted_sample_of_particles():
    smc = blackjax.tempered_smc(
        logprior_fn=compute_log_density,
        loglikelihood_fn=lambda position: position["mu"],
        mcmc_step_fn=blackjax.mala.build_kernel(),
        mcmc_init_fn=blackjax.mala.init,
        mcmc_parameters={"step_size": jnp.array([0.1])},
        resampling_fn=blackjax.smc.resampling.systematic,
        num_mcmc_steps=1,
    )
    with jax.numpy_rank_promotion("allow"):
        state, _ = jax.jit(smc.step)(KEY, smc.init(POSITIONS), 0.5)
    tuned_state = blackjax.smc.inner_kernel_tuning.StateWithParameterOverride(
        state, {"step_size": jnp.array([0.1])}
    )
    for samples in (state, tuned_state):
        sample = read_input(samples)
        assert sample.table.dimension == 3
        np.testing.assert_allclose(sample.weights, state.weights / state.weights.max(), rtol=1e-6)
    taken = make_coreset(tuned_state, INDICES).take(tuned_state)
    assert taken.parameter_override["step_size"].shape == (1,)
    particles, weights, temperature = taken.sampler_state
    np.testing.assert_array_equal(particles["mu"], state.particles["mu"][INDICES])
    np.testing.assert_allclose(weights, 0.1)
    assert temperature == 0.5


def load_npz():
    file = io.BytesIO()
    np.savez(file, a=X[:, 0], b=X[:, 1:])
    file.seek(0)
    return np.load(file)


def load_compound_dataset():
    return h5py.File(io.BytesIO(), "w").create_dataset("x", data=FRAME.to_records(index=False))


CONTAINERS = {
    "record array": lambda: FRAME.to_records(index=False),
    "structured array": lambda: X.view([("a", float), ("b", float, 2)])[:, 0],
    "nested fields": lambda: X.view([("a", float), ("b", [("x", float), ("y", float)])])[:, 0],
    "compound dataset": load_compound_dataset,
    "npz": load_npz,
    "nested npz": lambda: {"run": load_npz()},
    "object array": lambda: X.astype(object),
    "object columns": lambda: FRAME.astype(object),
    "decimal objects": lambda: FRAME.map(Decimal),
    "pandas lists": lambda: pd.DataFrame({"a": X[:, 0], "b": list(X[:, 1:])}),
    "polars lists": lambda: pl.DataFrame({"a": X[:, 0], "b": X[:, 1:].tolist()}),
    "polars nested lists": lambda: pl.DataFrame({"a": X[:, None].tolist()}),
    "polars objects": lambda: pl.DataFrame(
        {"a": pl.Series(X[:, 0].tolist(), dtype=pl.Object), "b": X[:, 1:]}
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_container_is_read_and_taken_like_plain_array(name):
    samples = CONTAINERS[name]()
    np.testing.assert_array_equal(get_matrix(read_input(samples, sample_ndim=1).table), X)
    taken = make_coreset(samples, INDICES, sample_ndim=1).take(samples)
    np.testing.assert_array_equal(get_matrix(read_input(taken, sample_ndim=1).table), X[INDICES])
    if name not in ("npz", "compound dataset"):
        assert type(taken) is type(samples)


def test_structured_array_of_chains_needs_sample_ndim():
    chains = FRAME.to_records(index=False).reshape(4, 50)
    with pytest.raises(ValueError, match="sample_ndim=2"):
        read_input(chains)
    taken = make_coreset(chains, INDICES, sample_ndim=2).take(chains)
    np.testing.assert_array_equal(taken["b"], X[INDICES, 1])


def test_take_preserves_scalar_entries():
    samples = {"x": X, "log_evidence": np.array(-3.0)}
    assert make_coreset(samples, INDICES, variables="x").take(samples)["log_evidence"] == -3


@pytest.mark.parametrize(
    "frame, error_type, message",
    [
        (pl.DataFrame({"k": [[1.0], [1.0, 2.0]]}), TypeError, r"\['k'\] must hold.*one length"),
        (pl.DataFrame({"k": [[1.0], None]}), ValueError, r"\['k'\].*row 1"),
        (pl.DataFrame({"k": [[1.0], [None]]}), ValueError, r"\['k'\].*row 1"),
        (pd.DataFrame({"k": [1.0, pd.NA]}, dtype=object), ValueError, r"\['k'\].*row 1"),
        (pd.DataFrame({"k": [1.0, "#DIV/0!"]}), TypeError, r"\['k'\] must hold.*#DIV/0!"),
        (
            pd.DataFrame({"k": [1.0, 1j]}, dtype=object),
            TypeError,
            r"\['k'\] must hold real numbers",
        ),
    ],
)
def test_unreadable_column_is_named(frame, error_type, message):
    with pytest.raises(error_type, match=message):
        read_input(frame)


ENSEMBLE = RNG.normal(size=(40, 40))
MEMBERS = np.arange(0, 40, 4)


@pytest.mark.parametrize(
    "dim", ["realization", "Realisation", "member", "number", "sample", "draw"]
)
def test_xarray_draws_are_found_by_name(dim):
    ensemble = xr.DataArray(ENSEMBLE, dims=("time", dim))
    for samples in (ensemble, xr.Dataset({"forcing": ensemble[:, 0], "x": ensemble})):
        np.testing.assert_array_equal(get_matrix(read_input(samples).table), ENSEMBLE.T)
    taken = make_coreset(ensemble, MEMBERS).take(ensemble)
    np.testing.assert_array_equal(taken, ENSEMBLE[:, MEMBERS])


def test_xarray_chains_are_found_with_any_name_of_draws():
    chains = xr.DataArray(X.reshape(50, 4, 3), dims=("sample", "chain", "k"))
    assert read_input(chains).table.sample_shape == (4, 50)


@pytest.mark.parametrize("dims", [("time", "run"), ("member", "realization"), ("chain", "step")])
def test_unclear_xarray_dimensions_are_rejected(dims):
    with pytest.raises(ValueError, match="Rename that dimension to 'draw'"):
        read_input(xr.DataArray(ENSEMBLE, dims=dims))


def test_coreset_records_xarray_dimension():
    ensemble = xr.DataArray(ENSEMBLE, dims=("run", "time"))
    coreset = make_coreset(ensemble, MEMBERS, sample_ndim=1)
    np.testing.assert_array_equal(coreset.take(ensemble.T), ENSEMBLE[MEMBERS].T)
    other = xr.DataArray(ENSEMBLE, dims=("member", "run"))
    assert coreset.take(other).sizes == {"member": 40, "run": 10}
    with pytest.raises(ValueError, match="not clear which count draws"):
        coreset.take(ensemble[0])


def test_aligned_xarray_values_are_matched_by_size():
    values = xr.DataArray(X.T, dims=("time", "run"))
    np.testing.assert_array_equal(make_coreset(X, INDICES).take(values), X[INDICES].T)
    np.testing.assert_array_equal(get_matrix(read_input(X, scores=values).scores), X)
