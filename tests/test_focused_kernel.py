"""The kernel for `focus=` is fitted and evaluated alike in NumPy and in a compiled program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from canonical import SHORT_SAMPLE
from input_support import read_input

from jax_kt._backend.config import CPU
from jax_kt._input.focus import apply_focus
from jax_kt._kernels.default.focused import fit_focus_parameters
from jax_kt._linalg.gram_operator import GramOperator

VALUES = SHORT_SAMPLE[:, :1] + SHORT_SAMPLE[:, 1:2] * SHORT_SAMPLE[:, 2:]


@pytest.mark.slow
def test_focus_parameters_are_equal_on_host_and_device(no_compilation):
    measure = apply_focus(read_input(SHORT_SAMPLE), [VALUES]).build_measure()

    def fit_parameters(points):
        return fit_focus_parameters(
            draw_kernel=measure.kernel.draw_kernel,
            focus_kernel=measure.kernel.focus_kernel,
            pilot=points[:, :3],
            pilot_values=points[:, 3:],
        )

    with no_compilation():
        actual = fit_parameters(measure.points)
    expected = fit_parameters(jnp.asarray(measure.points))
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-3, atol=1e-4, strict=True)


def test_pair_values_in_numpy_match_gram_matrix():
    measure = jax.device_get(apply_focus(read_input(SHORT_SAMPLE), [VALUES]).build_measure())
    operator = GramOperator(measure.kernel, measure.points[:50], CPU)
    reversed_features = jax.tree.map(np.flipud, operator.features)
    actual = operator.kernel.compute_pair_values(operator.features, reversed_features)
    assert isinstance(actual, np.ndarray)
    gram = np.asarray(jax.jit(GramOperator.compute_matrix)(operator))
    np.testing.assert_allclose(actual, np.fliplr(gram).diagonal(), rtol=1e-4, strict=True)
