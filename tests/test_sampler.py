"""`thin_sampler`, with BlackJAX's own samplers."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from path_support import shard_array

import jax_kt as kt

KEY = jax.random.key(0)
KERNEL = kt.Gaussian(1.5)
SIZE = 40


def compute_log_density(position):
    return -0.5 * (position["a"] ** 2 + jnp.sum(position["b"] ** 2))


SAMPLER = blackjax.mala(compute_log_density, step_size=0.5)


def make_chain_states(chain_count, start):
    positions = {"a": jnp.full(chain_count, start), "b": jnp.zeros((chain_count, 1))}
    return jax.vmap(SAMPLER.init)(positions)


def test_thin_sampler_returns_the_draws_at_its_indices():
    state = SAMPLER.init({"a": jnp.zeros(()), "b": jnp.zeros(1)})
    points, coreset = kt.thin_sampler(KEY, SAMPLER, state, 9001, SIZE, kernel=KERNEL)

    def take_step(state, index):
        state, _ = SAMPLER.step(jax.random.fold_in(jax.random.split(KEY, 3)[0], index), state)
        return state, state.position

    _, chain = jax.lax.scan(take_step, state, jnp.arange(9001))
    assert coreset.draws == 9001
    for name, values in coreset.take(chain).items():
        np.testing.assert_allclose(points[name], values, atol=1e-4)
        np.testing.assert_allclose(values.mean(axis=0), chain[name].mean(axis=0), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["eager", "jit", "shards"])
def test_thin_sampler_removes_the_burn_in_of_several_chains(path):
    states = make_chain_states(8, start=300.0)
    if path == "shards":
        states = jax.tree.map(shard_array, states)

    def run_sampler(states):
        return kt.thin_sampler(KEY, SAMPLER.step, states, 700, SIZE, scores=True, kernel=KERNEL)

    points, coreset = (jax.jit(run_sampler) if path == "jit" else run_sampler)(states)
    values = np.c_[points["a"], points["b"]]
    np.testing.assert_allclose(values.mean(axis=0), 0, atol=0.03)
    np.testing.assert_allclose(values.std(axis=0), 1, atol=0.06)
    assert np.max(coreset.indices) < 8 * 700
    assert len(set(np.asarray(coreset.indices) % 8)) > 4


@pytest.mark.slow
def test_thin_sampler_without_scores_traces_no_debiasing_under_jit(monkeypatch):
    monkeypatch.setattr("jax_kt._execution.stream_scores.compute_debiased_weights", None)

    def run_sampler(states):
        return kt.thin_sampler(KEY, SAMPLER, states, 100, SIZE, kernel=KERNEL)[0]

    assert jax.eval_shape(run_sampler, make_chain_states(2, start=0.0))["a"].shape == (SIZE,)


def test_thin_sampler_names_each_invalid_argument():
    states = make_chain_states(2, start=0.0)
    with pytest.raises(TypeError, match=r"sampler\.init"):
        kt.thin_sampler(KEY, SAMPLER, states.position, 100, SIZE)
    with pytest.raises(ValueError, match="size=40 exceeds the 20 draws"):
        kt.thin_sampler(KEY, SAMPLER, states, 10, SIZE)
    with pytest.raises(ValueError, match="chain_count=3"):
        kt.thin_sampler(KEY, SAMPLER, states, 100, SIZE, chain_count=3)
    with pytest.raises(ValueError, match="over the limit"):
        kt.thin_sampler(KEY, SAMPLER, states, 2**31, SIZE)
    walk = blackjax.normal_random_walk(lambda x: -x @ x, jnp.ones(2))
    with pytest.raises(ValueError, match="logdensity_grad"):
        kt.thin_sampler(KEY, walk, walk.init(jnp.zeros(2)), 100, SIZE, scores=True)
