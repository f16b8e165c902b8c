"""The migration of the default kernel from file format 1."""

from typing import Any

import jax
import numpy as np

from .._kernels.default.kernel import Standardisation, TermWeights
from .._kernels.default.marginals import PiecewiseLinear
from .._kernels.default.modes import ModePartition
from .._kernels.default.whitening import Whitening


def migrate_default_kernel(fields: dict[str, Any]) -> dict[str, Any]:
    """The same function, with zeros for the terms of radii and modes, which format 1 lacks.

    Its `slopes` hold those of z and then of t, each outside the `knots` and then between them.
    """
    knots = np.asarray(fields["knots"])
    slopes = np.asarray(fields["slopes"])
    weights = np.asarray(fields["weights"])
    *batch_shape, knot_count, dimension = knots.shape
    if slopes.shape != (*batch_shape, 2, knot_count, dimension) or weights.shape[-1] != 5:
        raise ValueError(
            f"the default kernel has knots of shape {knots.shape}, but slopes of shape "
            f"{slopes.shape} and weights of shape {weights.shape}"
        )

    def make_zeros(*shape: int) -> np.ndarray:
        return np.zeros((*batch_shape, *shape), knots.dtype)

    new_fields = {
        "standardisation": Standardisation(
            inner_map=PiecewiseLinear(knots, slopes[..., 0, 1:, :]),
            outer_slope=slopes[..., 0, 0, :],
            start=fields["start"],
        ),
        "whitening": Whitening(fields["whitening"], remainder=None),
        "ranked_coordinates": np.tile(np.arange(dimension, dtype=np.int32), (*batch_shape, 1)),
        "coordinate_scores": PiecewiseLinear(knots, slopes[..., 1, 1:, :]),
        "radius_scores": PiecewiseLinear(make_zeros(2, 2), make_zeros(1, 2)),
        "modes": ModePartition(make_zeros(0, dimension), make_zeros(0), make_zeros(0)),
        "weights": TermWeights(*np.moveaxis(weights, -1, 0), modes=make_zeros()),
    }
    unchanged_fields = {name: fields[name] for name in ("gaussian", "origin", "rank", "falloff")}
    return unchanged_fields | jax.device_put(new_fields)
