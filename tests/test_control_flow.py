"""The loop helpers give the same results on NumPy arrays and when traced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kt._backend.control_flow import map_leading_axis, run_loop, run_until_done, set_at


def run_each_helper(xp, values, static_trip_count):
    def run_doubling(limit):
        return run_until_done(
            xp,
            lambda state: 2 * state,
            values,
            is_done=lambda state: state.max() > limit,
            max_step_count=5,
            static_trip_count=static_trip_count,
        )

    return [
        run_loop(xp, lambda index, state: state + index, values, 4),
        run_doubling(7),
        run_doubling(1000),
        map_leading_axis(xp, lambda pair: {"sum": pair[0] + pair[1]}, (values, values))["sum"],
        set_at(values, 0, 9),
        values,
    ]


@pytest.mark.parametrize("mode", ["numpy", "while loop", "static loop"])
def test_helpers_match_expected_values(mode):
    def run_helpers(values):
        return run_each_helper(np if mode == "numpy" else jnp, values, mode == "static loop")

    actual = (run_helpers if mode == "numpy" else jax.jit(run_helpers))(
        np.array([1, 2], np.float32)
    )
    np.testing.assert_array_equal(actual, [[7, 8], [4, 8], [32, 64], [2, 4], [9, 2], [1, 2]])
