"""The sample that `exclude=`, `focus=` and `scores=` prepare for a method."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference

from jax_kt._debias.debias import debias_sample
from jax_kt._input.constraints import apply_constraints
from jax_kt._input.focus import apply_focus, read_focus
from jax_kt._input.pipeline import open_sample, read_sample

CODES = np.random.default_rng(0).integers(4, size=(200, 2))
FOCUS = reference.draw_normal(200, 1)


def prepare_sample(samples, **options):
    return read_sample(open_sample(samples, **options))


def compute_bit_similarity(x, y):
    """Bitwise operations raise a `TypeError` on floats."""
    return jnp.exp(-jnp.sum((x ^ y) & 1))


def test_exclude_of_invalid_row_allows_row_that_filled_it():
    samples = reference.draw_normal(20, 2)
    samples[0] = np.nan
    samples[1] = samples[2]
    weights = np.r_[0, 0, np.arange(18, 0, -1)]
    sample = apply_constraints(prepare_sample(samples, weights=weights), None, [0, 1], size=3)
    # Row 1 also has weight zero, but it is valid, and so its repeat is excluded.
    assert np.flatnonzero(sample.get_selectable_weights()).tolist() == list(range(3, 20))


def test_focus_with_function_kernel_keeps_integers_and_ignores_offset():
    sample = prepare_sample(CODES, kernel=compute_bit_similarity)
    plain = apply_focus(sample, [FOCUS]).build_measure()
    shifted = apply_focus(sample, [FOCUS + 1e9]).build_measure()
    np.testing.assert_array_equal(shifted.points[:, :2], CODES)
    np.testing.assert_allclose(shifted.points, plain.points, atol=1e-6)
    x, y = shifted.points[:2]
    assert shifted.kernel.draw_kernel(x[:2], y[:2]) == compute_bit_similarity(*CODES[:2])


def test_focus_rejects_integers_that_floats_would_round():
    samples = CODES + 2**24
    sample = prepare_sample(samples, kernel=compute_bit_similarity)
    with pytest.raises(ValueError, match=r"integers in samples must be below .* got 16777216"):
        read_focus(FOCUS, samples, sample)


@pytest.mark.parametrize("convert_cell", [list, np.asarray])
def test_pandas_list_column_is_read_as_matrix(convert_cell):
    matrix = reference.draw_normal(20, 3)
    cells = [convert_cell(row) for row in matrix]
    table = prepare_sample(pd.DataFrame({"x": cells})).table
    np.testing.assert_array_equal(table.leaves[0], matrix)
    with pytest.raises(ValueError, match="row 20 contains NaN"):
        prepare_sample(pd.DataFrame({"x": [*cells, None]}))
    with pytest.raises(TypeError, match="all have one length"):
        prepare_sample(pd.DataFrame({"x": [*cells, [1.0] * 2, [1.0] * 4]}))


def draw_chain_with_burn_in(initial_distance):
    """Over 85% of the chain, the distance in each of 300 coordinates decays to 0.1."""
    progress = np.arange(2000)[:, None] / 1700
    distances = initial_distance * (0.1 / initial_distance) ** progress
    return reference.draw_normal(2000, 300) + distances


def test_debias_removes_shift_along_burn_in_with_many_coordinates():
    samples = draw_chain_with_burn_in(1000)
    weights = debias_sample(prepare_sample(samples, scores=-samples)).weights
    mean = np.average(samples, axis=0, weights=weights)
    assert abs(mean.sum() / np.sqrt(300)) < 0.1


def test_debias_rejects_chain_whose_burn_in_has_not_ended():
    # The last draw is still 0.8 standard deviations from the density, along the diagonal.
    samples = draw_chain_with_burn_in(10)
    with pytest.raises(ValueError, match=r"burn-in has not ended.* 0\.\d\d standard deviations"):
        debias_sample(prepare_sample(samples, scores=-samples))
