"""One statistic of one output, with what its confidence intervals are computed from.

Each kind has a `value` and a `compute_interval(level, is_total)`. With `is_total` the interval is
for the distribution that the sample was drawn from, and otherwise for the sample itself.
"""

from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from .transforms import Transform

REFERENCE_LEVEL = 0.95
# Intervals allow for this many runs more, with an outcome that no run has shown. For an event
# that never occurred, the upper end at 95% is then 3 / runs.
UNSEEN_RUN_COUNT = 0.81


class Interval(NamedTuple):
    lower: float
    upper: float


class Statistic(Protocol):
    @property
    def value(self) -> float: ...

    def compute_interval(self, level: float, is_total: bool) -> Interval: ...


class Exact(NamedTuple):
    value: float

    def compute_interval(self, level: float, is_total: bool) -> Interval:
        return Interval(self.value, self.value)


class Expectation(NamedTuple):
    """A mean, with a Student t interval that is longer on the side of its error's skew.

    Attributes:
        sample_variance: The variance of the sample's own mean.
    """

    value: float
    variance: float
    sample_variance: float
    degrees_of_freedom: float
    skewness: float

    def compute_interval(self, level: float, is_total: bool) -> Interval:
        normal_quantile = compute_normal_quantile(level)
        width = stdtrit(self.degrees_of_freedom, (1 + level) / 2) * np.sqrt(self.variance)
        # The first term of the Cornish-Fisher expansion for a studentised mean.
        shift = self.skewness * (2 * normal_quantile**2 + 1) / 6 * np.sqrt(self.variance)
        sample_width = is_total * normal_quantile * np.sqrt(self.sample_variance)
        lower = self.value - np.hypot(width + max(-shift, 0), sample_width)
        upper = self.value + np.hypot(width + max(shift, 0), sample_width)
        return Interval(lower, upper)


class Probability(NamedTuple):
    """The weight of the draws in an event.

    Attributes:
        known: The weight of the runs that are in the event.
        predicted: The expected weight of the other draws that are in it.
        remaining: The weight of all those other draws.
        variance: That of `predicted`.
        unseen_above: What one residual more extreme than the runs' could add to `predicted`.
        unseen_below: What it could subtract.
        sample_variance: The variance of the sample's own frequency of the event.
        sample_step: How much one more independent draw could change that frequency.
    """

    known: float
    predicted: float
    remaining: float
    variance: float
    unseen_above: float
    unseen_below: float
    sample_variance: float
    sample_step: float

    @property
    def value(self) -> float:
        return min(self.known + self.predicted, 1.0)

    def compute_interval(self, level: float, is_total: bool) -> Interval:
        remaining = max(self.remaining, 1e-100)
        lower, upper = _compute_beta_interval(
            mean=self.predicted / remaining,
            variance=self.variance / remaining**2,
            step_down=self.unseen_below / remaining,
            step_up=self.unseen_above / remaining,
            level=level,
        )
        lower = self.known + self.remaining * lower
        upper = self.known + self.remaining * upper
        if is_total:
            step = UNSEEN_RUN_COUNT * self.sample_step
            sample = _compute_beta_interval(self.value, self.sample_variance, step, step, level)
            lower = self.value - np.hypot(self.value - lower, self.value - sample.lower)
            upper = self.value + np.hypot(upper - self.value, sample.upper - self.value)
        return Interval(max(lower, 0.0), min(upper, 1.0))


class Quantile(NamedTuple):
    """A quantile, with its intervals at `REFERENCE_LEVEL`.

    Other levels stretch those in the latent space of `transform`, as a normal error would.
    """

    value: float
    interval: Interval
    total_interval: Interval
    transform: Transform

    def compute_interval(self, level: float, is_total: bool) -> Interval:
        interval = self.total_interval if is_total else self.interval
        if level == REFERENCE_LEVEL:
            return interval
        factor = compute_normal_quantile(level) / compute_normal_quantile(REFERENCE_LEVEL)
        latent = self.transform.compute_latent(np.array([self.value, *interval]))
        if not np.isfinite(latent[0]):
            return interval
        ends = self.transform.compute_values(latent[0] + factor * (latent[1:] - latent[0]))
        return Interval(*np.where(np.isfinite(interval), ends, interval))


class StandardDeviation(NamedTuple):
    variance: Statistic

    @property
    def value(self) -> float:
        return np.sqrt(max(self.variance.value, 0))

    def compute_interval(self, level: float, is_total: bool) -> Interval:
        return Interval(*np.sqrt(np.maximum(self.variance.compute_interval(level, is_total), 0)))


class EventVariance(NamedTuple):
    """The variance p (1 - p) of an output that is 0 or 1."""

    probability: Statistic

    @property
    def value(self) -> float:
        return self.probability.value * (1 - self.probability.value)

    def compute_interval(self, level: float, is_total: bool) -> Interval:
        lower, upper = self.probability.compute_interval(level, is_total)
        probabilities = np.array([lower, upper, np.clip(0.5, lower, upper)])
        variances = probabilities * (1 - probabilities)
        return Interval(variances.min(), variances.max())


def compute_standard_error(statistic: Statistic, is_total: bool) -> float:
    """The standard deviation of a normal error whose interval is as long, in mean square."""
    ends = np.array(statistic.compute_interval(REFERENCE_LEVEL, is_total))
    distance = np.hypot(*(ends - statistic.value)) / np.sqrt(2)
    return distance / compute_normal_quantile(REFERENCE_LEVEL)


def compute_normal_quantile(level: float) -> float:
    """The half-width of a normal interval, in standard deviations."""
    return float(ndtri((1 + level) / 2))


def _compute_beta_interval(
    mean: float, variance: float, step_down: float, step_up: float, level: float
) -> Interval:
    """Each end is a quantile of a beta distribution, after one more observation on its side.

    For equally weighted binary observations, this is close to the Clopper-Pearson interval.
    """
    mean = min(max(mean, 0.0), 1.0)
    step_down = min(step_down, mean / 2)
    step_up = min(step_up, (1 - mean) / 2)
    tail = (1 - level) / 2
    lower = _compute_beta_quantile(
        mean - step_down * mean, variance + (step_down * mean) ** 2, tail
    )
    upper_step = step_up * (1 - mean)
    upper = _compute_beta_quantile(mean + upper_step, variance + upper_step**2, 1 - tail)
    return Interval(min(lower, mean), max(upper, mean))


def _compute_beta_quantile(mean: float, variance: float, probability: float) -> float:
    if variance < 1e-30 or not 1e-15 < mean < 1 - 1e-15:
        return mean
    # No distribution on [0, 1] has a variance of more than mean * (1 - mean).
    count = max(mean * (1 - mean) / variance - 1, 1.0)
    shapes = np.array([mean, 1 - mean]) * count
    if shapes.min() > 1e6:
        return mean + float(ndtri(probability)) * np.sqrt(variance)
    return float(betaincinv(*shapes, probability))
