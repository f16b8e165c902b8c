"""The points that a method selects from."""

from typing import Any, NamedTuple

from jaxtyping import Int, Shaped

from .._linalg.gram_operator import GramOperator
from .measure import Measure
from .projection import ProjectedError
from .subset import WeightedSubset


class Summary(NamedTuple):
    """A sample, or a summary of it, as one matrix of points."""

    measure: Measure
    draw_count: int
    """The length of the sample."""
    sample_indices: Int[Any, " n"] | None = None
    """The index in the sample of each point, or None if the points are the sample."""
    kept_points: Shaped[Any, "kept d"] | None = None
    """Points that are in the coreset already."""


class Pool(NamedTuple):
    """Few enough points for a Gram matrix, and what is known of their error."""

    operator: GramOperator
    """The features of the pool's points, followed by those of any kept points."""
    subset: WeightedSubset
    """Each point's index in the `Summary`, and its weights, which sum to 1."""
    error: ProjectedError | None
    """The summary less the pool. None if they are equal, and the coreset has one part."""
