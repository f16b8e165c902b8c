"""The import hook that checks shape annotations in all the other tests."""

import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float
from shapes import check_shapes

import jax_kt as kt
from jax_kt._backend.arrays import sum_by_index
from jax_kt._statistics import resampling


def test_shapes_are_checked_under_pytest():
    with pytest.raises(TypeError, match="max_multiplicities"):
        resampling.enforce_multiplicities(jnp.arange(3), jnp.ones((5, 1), int), 3)


def test_package_function_rejects_axes_of_unequal_length():
    sum_by_index(np.arange(3), np.ones(3), 3)
    with pytest.raises(TypeError, match="In sum_by_index, values does not match"):
        sum_by_index(np.arange(3), values=np.ones(4), length=3)


def test_package_dataclass_rejects_field_of_wrong_shape():
    with pytest.raises(TypeError, match="weights does not match"):
        kt.Measure(np.ones((3, 2)), np.ones(4), kt.Gaussian())


def test_result_is_checked_against_axes_of_arguments():
    @check_shapes
    def slice_values(values: Float[Array, " n"], start: int) -> tuple[Float[Array, " n"], int]:
        return values[start:], start

    slice_values(np.ones(3), start=0)
    with pytest.raises(TypeError, match="return does not match"):
        slice_values(np.ones(3), start=1)
