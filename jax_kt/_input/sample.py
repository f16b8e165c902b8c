"""A validated sample, and the kernel and points that are derived from it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from .._backend.arrays import AnyArray, move_to_host
from .._backend.metadata import set_kernel_schema
from .._kernels.base import Kernel
from .._kernels.default.fit import count_pilot_rows, fit_default_kernel
from .._kernels.default.kernel import DefaultKernel
from .._kernels.default.scales import compute_bandwidths
from .._kernels.radial import ScaledGaussian
from .._statistics.resampling import sample_stratified
from .._summary.measure import Measure
from .._summary.subset import make_fixed_permutation
from .._validation import DeferredChecks, is_traced
from .centring import Centring
from .table import Table, select_pilot_rows

# A shorter sample's pilot repeats its rows, so that it has enough gaps to compare.
_MIN_PILOT_ROWS = 64


class _CentredPilot(NamedTuple):
    centring: Centring
    points: Float[AnyArray, "m d"]
    max_deviation: Float[AnyArray, " d"]
    """For each coordinate, zero only if it is constant in the whole sample."""


@dataclass(frozen=True)
class PreparedSample:
    table: Table
    weights: Float[AnyArray, " n"] | None = None
    """Scaled so that the largest is 1, which makes equal weights exact; None if none were given."""
    scores: Table | None = None
    user_kernel: Kernel | None = None
    centred: bool = True
    """Whether every kernel in use lets the points be centred."""
    deferred_checks: DeferredChecks = field(default_factory=list)
    log2_unit: Any = 0.0
    """The base-2 logarithm of the maximum input weight before normalisation."""
    kept: Int[AnyArray, " m"] | None = None
    """With `keep=`, the indices of the draws that are in the coreset already."""
    allowed: Bool[AnyArray, " n"] | None = None
    """With `keep=` or `exclude=`, which draws may be added to the coreset."""
    unfilled_table: Table | None = None
    """With weights, `table` as it was before `fill_invalid_rows`."""

    @cached_property
    def pilot_rows(self) -> Int[AnyArray, " m"]:
        """Row indices in random order, sampled in proportion to any weights."""
        table = self.table
        row_count = count_pilot_rows(table.dimension)
        if self.weights is None:
            row_count = min(max(table.draws, _MIN_PILOT_ROWS), row_count)
            return select_pilot_rows(table.draws, table.dimension, row_count)
        # Signed weights have their mass where they are large.
        weights = jax.lax.stop_gradient(self.weights) if is_traced(self.weights) else self.weights
        rows = sample_stratified(abs(move_to_host(weights)), row_count)
        return rows[make_fixed_permutation(row_count)]

    @cached_property
    def pilot(self) -> Table:
        return self.table.take_rows(self.pilot_rows)

    @cached_property
    def centring(self) -> Centring:
        return Centring.from_pilot(self.pilot, centre=self.centred)

    @cached_property
    def kernel(self) -> Kernel:
        return self.default_kernel if self.user_kernel is None else self.user_kernel

    @cached_property
    def default_kernel(self) -> DefaultKernel:
        pilot = self._centred_pilot
        kernel = fit_default_kernel(
            pilot.points,
            pilot.max_deviation,
            draw_count=self.table.draws,
            moving=self._get_moving_mask(),
        )
        return set_kernel_schema(pilot.centring.untranslate_kernel(kernel), self.table.names)

    @cached_property
    def gaussian(self) -> ScaledGaussian:
        """The Gaussian term of `default_kernel`, computed without fitting the other terms."""
        pilot = self._centred_pilot
        bandwidth = compute_bandwidths(pilot.points, pilot.max_deviation)
        return set_kernel_schema(
            ScaledGaussian(bandwidth, self._get_moving_mask()), self.table.names
        )

    @cached_property
    def _centred_pilot(self) -> _CentredPilot:
        centring = self.centring if self.centred else Centring.from_pilot(self.pilot, centre=True)
        points = move_to_host(centring.compute_points(self.pilot))
        # Rare values can miss the pilot, so constant columns there are looked up in the whole.
        extremes = points
        if is_traced(points) or not points.any(axis=0).all():
            extremes = move_to_host(centring.compute_points(self.table.compute_extremes()))
        return _CentredPilot(centring, points, abs(extremes).max(axis=0))

    def _get_moving_mask(self) -> Bool[Array, " d"] | None:
        if self.scores is None:
            return None
        max_deviation = self._centred_pilot.max_deviation
        return jax.device_put((max_deviation > 0) | ~max_deviation.any())

    def compute_points(self) -> Shaped[AnyArray, "n d"]:
        return self.centring.compute_points(self.table)

    def get_weights(self) -> Float[AnyArray, " n"]:
        """The weights, or ones if the sample has none."""
        ones = np.ones(self.table.draws, jax.dtypes.canonicalize_dtype(float))
        return ones if self.weights is None else self.weights

    def get_selectable_weights(self) -> Float[AnyArray, " n"] | None:
        """The weights of the draws that may be selected, scaled up to the whole sample's sum."""
        if self.allowed is None:
            return self.weights
        weights = self.get_weights()
        selectable_weights = weights * self.allowed
        return selectable_weights * (weights.sum() / selectable_weights.sum())

    def get_kept_points(self) -> Shaped[AnyArray, "m d"] | None:
        if self.kept is None:
            return None
        return self.centring.compute_points(self.table.take_rows(self.kept))

    def build_measure(self) -> Measure:
        weights = self.get_selectable_weights()
        return Measure(
            self.compute_points(),
            weights,
            self.centring.translate_kernel(self.kernel),
            has_even_weights=weights is None,
            corrected_weights=None if self.allowed is None else self.get_weights(),
            sample_shape=self.table.sample_shape,
        )

    def select_draws(self, rows: Int[Any, " m"], weights: Any = None) -> "PreparedSample":
        """Some of the draws, with new weights and this sample's kernel."""
        scores = None if self.scores is None else self.scores.take_rows(rows)
        return PreparedSample(
            self.table.take_rows(rows),
            weights,
            scores,
            user_kernel=self.kernel,
            centred=self.centred,
        )


def build_shared_centring(*samples: PreparedSample) -> Centring:
    """One origin for all. A sample on the host sets it, as it may be more precise."""
    tables = tuple(sample.table for sample in samples)
    origin_table = next((table for table in tables if table.on_host), tables[0])
    return Centring.from_pilot(origin_table.take_pilot(), centre=samples[0].centred, others=tables)
