"""Increasing transforms of an output, after which a Gaussian process may fit it better."""

import abc
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.special import expit, logit

# With fewer distinct values than this, the likelihood cannot tell the transforms apart.
_MIN_DISTINCT_VALUES = 6
# The exponential of more than this, squared, could overflow.
_MAX_EXPONENT = 150
# Larger values result only from that limit, and stand for infinity.
_MAX_VALUE = 1e30


class Transform(abc.ABC):
    """A map from output values to latent values. Values outside its domain map to infinities."""

    penalty: float = 2.0
    """The negative log prior probability, relative to the identity."""
    is_linear: bool = False

    @property
    def support(self) -> tuple[float, float]:
        """The least and greatest value that the transform allows."""
        lower, upper = self.compute_values(np.array([-np.inf, np.inf]))
        return (lower if lower > -_MAX_VALUE else -np.inf, upper if upper < _MAX_VALUE else np.inf)

    @abc.abstractmethod
    def compute_latent(self, values: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def compute_values(self, latent: np.ndarray) -> np.ndarray:
        """The inverse of `compute_latent`."""

    @abc.abstractmethod
    def compute_log_derivative(self, values: np.ndarray) -> np.ndarray:
        """The logarithm of the derivative of `compute_latent`."""


@dataclass(frozen=True)
class Identity(Transform):
    penalty = 0.0
    is_linear = True

    def compute_latent(self, values: np.ndarray) -> np.ndarray:
        return values

    def compute_values(self, latent: np.ndarray) -> np.ndarray:
        return latent

    def compute_log_derivative(self, values: np.ndarray) -> np.ndarray:
        return np.zeros_like(values)


@dataclass(frozen=True)
class Logarithm(Transform):
    """For outputs that all have the given `sign`."""

    sign: float
    penalty = 0.5

    def compute_latent(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return self.sign * np.log(np.maximum(self.sign * values, 0))

    def compute_values(self, latent: np.ndarray) -> np.ndarray:
        return self.sign * np.exp(np.minimum(self.sign * latent, _MAX_EXPONENT))

    def compute_log_derivative(self, values: np.ndarray) -> np.ndarray:
        return -np.log(self.sign * values)


@dataclass(frozen=True)
class Power(Transform):
    """For outputs that all have the given `sign`."""

    sign: float
    exponent: float

    def compute_latent(self, values: np.ndarray) -> np.ndarray:
        magnitudes = self.sign * values
        return self.sign * np.where(magnitudes < 0, -np.inf, abs(magnitudes) ** self.exponent)

    def compute_values(self, latent: np.ndarray) -> np.ndarray:
        return self.sign * np.maximum(self.sign * latent, 0) ** (1 / self.exponent)

    def compute_log_derivative(self, values: np.ndarray) -> np.ndarray:
        return np.log(self.exponent) + (self.exponent - 1) * np.log(self.sign * values)


@dataclass(frozen=True)
class Logit(Transform):
    """For outputs between 0 and `upper`."""

    upper: float

    def compute_latent(self, values: np.ndarray) -> np.ndarray:
        return logit(np.clip(values / self.upper, 0, 1))

    def compute_values(self, latent: np.ndarray) -> np.ndarray:
        return self.upper * expit(latent)

    def compute_log_derivative(self, values: np.ndarray) -> np.ndarray:
        return -np.log(values * (1 - values / self.upper))


@dataclass(frozen=True)
class InverseSinh(Transform):
    """Linear within `scale` of `centre`, and logarithmic beyond: for skewed or heavy tails."""

    centre: float
    scale: float
    penalty = 3.0

    def compute_latent(self, values: np.ndarray) -> np.ndarray:
        return np.arcsinh((values - self.centre) / self.scale)

    def compute_values(self, latent: np.ndarray) -> np.ndarray:
        return self.centre + self.scale * np.sinh(np.clip(latent, -_MAX_EXPONENT, _MAX_EXPONENT))

    def compute_log_derivative(self, values: np.ndarray) -> np.ndarray:
        return -np.log(np.hypot(values - self.centre, self.scale))


def list_transforms(values: Float[np.ndarray, " m"], unit: float) -> list[Transform]:
    """The candidates for an output that has been divided by `unit`. The first is the identity."""
    transforms: list[Transform] = [Identity()]
    levels = np.unique(values)
    if len(levels) < _MIN_DISTINCT_VALUES:
        return transforms
    lowest = float(levels[0])
    highest = float(levels[-1])
    median = float(levels[len(levels) // 2])
    if lowest > 0 or highest < 0:
        sign = np.sign(lowest)
        # The square suits a length or an amplitude.
        transforms += [Logarithm(sign), Power(sign, exponent=0.5), Power(sign, exponent=2)]
    if lowest > 0 and 0.5 < highest * unit < 1:
        transforms.append(Logit(1 / unit))
    spread = float(levels[3 * len(levels) // 4] - levels[len(levels) // 4])
    transforms.append(InverseSinh(median, spread))
    # A transform centred on a tied value would gain likelihood from the ties alone.
    if len(levels) > 0.8 * len(values):
        transforms.append(InverseSinh(lowest - (median - lowest) / 2, spread / 4))
        transforms.append(InverseSinh(highest + (highest - median) / 2, spread / 4))
    return transforms
