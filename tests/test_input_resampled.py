"""`two_sample_test` finds the copies of resampled draws under `jit`, as it does outside it."""

import jax
import numpy as np
from input_support import read_input
from sampling import draw_resampled

from jax_kt._two_sample.api import _group_copied_rows


def test_shuffled_copies_are_grouped_under_jit_and_vmap():
    generator = np.random.default_rng(0)
    resampled = draw_resampled(generator, 100, (400, 2))
    batch = np.float32([resampled, generator.normal(size=(400, 2))])

    def group_rows(samples):
        return _group_copied_rows(read_input(samples).table).leaves[0]

    grouped, independent = jax.jit(jax.vmap(group_rows))(batch)
    run_count = 1 + np.count_nonzero(np.diff(grouped[:, 0]))
    assert run_count == len(np.unique(batch[0, :, 0]))
    np.testing.assert_array_equal(grouped, group_rows(batch[0]))
    np.testing.assert_array_equal(independent, batch[1])
