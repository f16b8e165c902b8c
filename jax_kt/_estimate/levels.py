"""Outputs with tied values, such as events, counts and values that are clipped at a bound.

The surrogate is continuous. Each tied value therefore stands for an interval of latent values,
and a threshold becomes a cut between two such intervals.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .cuts import NO_CORRECTION, Cut, CutCalibrator, CutCorrection
from .intervals import Interval
from .model import Model, Output
from .transforms import Transform


class Levels(NamedTuple):
    """The distinct values of the runs.

    Attributes:
        step: The spacing of the values if they are integers with ties, and otherwise 0.
        support: The values that the output can take.
        lower_cut: Present if the least value is a bound.
        upper_cut: Present if the greatest value is a bound.
    """

    values: Float[np.ndarray, " levels"]
    is_tied: Bool[np.ndarray, " levels"]
    transform: Transform
    step: float
    support: Interval
    correction: CutCorrection = NO_CORRECTION
    lower_cut: Cut | None = None
    upper_cut: Cut | None = None

    def find_cut(self, threshold: float) -> float:
        """The latent value above which the output exceeds `threshold`. It never decreases."""
        if self.is_beyond_bound(threshold):
            return -np.inf if threshold < self.values[0] else np.inf
        if len(self.values) == 2 and self.lower_cut is not None:
            return self.lower_cut.latent
        index = np.searchsorted(self.values, threshold, side="right")
        if self.step:
            threshold = (np.floor(threshold / self.step) + 0.5) * self.step
        elif 0 < index < len(self.values):
            midpoint = (self.values[index - 1] + self.values[index]) / 2
            if self.is_tied[index - 1 if threshold < midpoint else index]:
                threshold = midpoint
        cut = self.correction.correct_cut(float(self.transform.compute_latent(np.array(threshold))))
        if self.lower_cut is not None:
            cut = max(cut, self.lower_cut.latent)
        if self.upper_cut is not None:
            cut = min(cut, self.upper_cut.latent)
        return cut

    def find_bound_cut(self, threshold: float) -> Cut | None:
        """The cut of a bound, if `threshold` separates that bound from the other values."""
        cut = self.find_cut(threshold)
        if self.lower_cut and (cut == self.lower_cut.latent or threshold < self.values[1]):
            return self.lower_cut
        if self.upper_cut and (cut == self.upper_cut.latent or threshold >= self.values[-2]):
            return self.upper_cut
        return None

    def is_beyond_bound(self, threshold: float) -> bool:
        is_below = self.lower_cut is not None and threshold < self.values[0]
        return is_below or (self.upper_cut is not None and threshold >= self.values[-1])

    def round_value(self, value: float) -> float:
        return np.round(value / self.step) * self.step if self.step else value


def find_bounds(values: Float[np.ndarray, " m"]) -> Interval:
    """An extreme value that is more frequent than its neighbour is taken to be a bound."""
    levels, counts = np.unique(values, return_counts=True)
    is_binary = len(levels) == 2
    lower = levels[0] if is_binary or counts[0] > counts[1] else -np.inf
    return Interval(lower, levels[-1] if is_binary or counts[-1] > counts[-2] else np.inf)


def find_levels(model: Model, output: Output, calibrator: CutCalibrator) -> Levels:
    values, counts = np.unique(output.values, return_counts=True)
    is_tied = (counts > 1) | (len(values) == 2)
    step = 1 / model.units[output.column]
    is_integer = is_tied.any() and (values % step == 0).all()
    bounds = find_bounds(output.values)
    support = Interval(*output.transform.support)
    if model.is_event[output.column]:
        support = Interval(0.0, 1.0)
    elif values[0] == 0 and (is_tied[0] or is_integer):
        support = Interval(0.0, np.inf)
    levels = Levels(values, is_tied, output.transform, step if is_integer else 0.0, support)
    if not len(calibrator.node_weights):
        return levels

    def calibrate_bound(threshold: float) -> Cut:
        return calibrator.calibrate_bound(levels.find_cut(threshold), output.values > threshold)

    below_greatest = float(np.nextafter(values[-1], -np.inf))
    return levels._replace(
        correction=calibrator.fit_correction(output.latent, output.unexplained_fraction),
        lower_cut=calibrate_bound(values[0]) if np.isfinite(bounds.lower) else None,
        upper_cut=calibrate_bound(below_greatest) if np.isfinite(bounds.upper) else None,
    )
