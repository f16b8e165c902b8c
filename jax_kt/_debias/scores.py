"""Scores as a matrix, and as part of the points of a Stein kernel."""

from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float

from .._backend.arrays import AnyArray, get_array_namespace
from .._input.sample import PreparedSample
from .._input.table import Table, join_columns
from .._kernels.stein import convert_to_stein
from .._summary.measure import Measure


def build_score_matrix(scores: Table) -> Float[AnyArray, "n d"]:
    """The scores in the default float dtype, clipped to its range."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    matrix = join_columns(scores.load_leaves().leaves)
    if matrix.dtype.itemsize > 4:
        limit = float(np.finfo(dtype).max)
        matrix = matrix.clip(-limit, limit)
    return matrix.astype(dtype)


def build_stein_measure(sample: PreparedSample) -> Measure:
    """Each draw followed by its score, under the Stein kernel of the sample's kernel."""
    assert sample.scores is not None
    measure = sample.build_measure()
    scores = build_score_matrix(sample.scores)
    xp = get_array_namespace(measure.points, scores)
    points = xp.concatenate([measure.points.astype(scores.dtype), scores], axis=1)
    return replace(measure, points=points, kernel=convert_to_stein(sample.kernel))
