"""`vmap` of a selection, as an accelerator runs it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jax_kt as kt
from jax_kt._backend.batching import call_with_bounded_batching
from jax_kt._backend.config import CPU
from jax_kt._methods.base import call_method


@pytest.mark.parametrize(
    ("max_batch_bytes", "expected_shape"), [(0, "[8,8]"), (2000, "[3,8,8]"), (10**6, "[6,8,8]")]
)
def test_call_with_bounded_batching_limits_the_sub_batch(max_batch_bytes, expected_shape):
    def sum_gram(x, scale):
        return call_with_bounded_batching(lambda: scale * (x @ x.T).sum(), max_batch_bytes)

    x = reference.draw_normal(96, 2).reshape(2, 6, 8, 2)
    nested = jax.vmap(jax.vmap(sum_gram, (0, None)), (0, 0))
    expected = np.array([[1.0], [2.0]]) * (x @ x.mT).sum(axis=(2, 3))
    np.testing.assert_allclose(nested(x, jnp.array([1.0, 2.0])), expected, rtol=1e-4)
    assert f"f32{expected_shape} = dot_general" in str(jax.make_jaxpr(nested)(x, jnp.ones(2)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [kt.Auto("fast"), kt.CompressPP(g=1)], ids=["Auto", "CompressPP"]
)
def test_batched_selection_follows_each_key_sample_weight_and_bandwidth(method):
    x = reference.draw_normal(3 * 1500, 2).reshape(3, 1500, 2).astype(np.float32)
    weights = np.exp(x[..., 0] * np.array([[-0.5], [0.0], [0.5]], np.float32))
    bandwidths = np.array([1.0, 1.5, 2.0])

    def select_indices(key, x, weights, bandwidth):
        measure = kt.Measure(x, weights, kt.Gaussian(bandwidth), has_even_weights=False)
        return call_with_bounded_batching(
            lambda: call_method(CPU, key, measure, method, 32).indices, 10**9
        )

    keys = jax.random.split(jax.random.key(0), 3)
    batch = jax.jit(jax.vmap(select_indices))(keys, x, weights, bandwidths)
    for i, indices in enumerate(np.asarray(batch)):
        error = reference.compute_mmd(x[i], x[i, indices], bandwidths[i], weights[i])
        assert error < reference.compute_random_mmd(x[i], 32, bandwidths[i]) / 2
