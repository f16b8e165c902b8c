"""Distributions with exact draws and scores, and chains that sample them with a bias."""

import numpy as np
from scipy.signal import lfilter
from scipy.special import expit, ndtr
from scipy.stats import gamma

NAMES = ["Gaussian", "correlated", "funnel", "Student t", "skewed", "two modes"]
BIASES = ["burn-in", "tempered", "step size"]

_CORRELATION = 0.999
_DEGREES_OF_FREEDOM = 5
_GAMMA_SHAPE = 1.5
_SECOND_MODE_PROBABILITY = 0.2
_SECOND_MODE_OFFSET = 8


def draw_exact_sample(name: str, draw_count: int, dimension: int, seed: int) -> np.ndarray:
    """Return independent draws of the distribution `name`, which is one of `NAMES`."""
    generator = np.random.default_rng([seed, dimension])
    return _transform_normals(name, generator.normal(size=(draw_count, dimension)), generator)


def draw_biased_chain(
    name: str, bias: str, draw_count: int, dimension: int, seed: int
) -> np.ndarray:
    """Return an autocorrelated chain for the distribution `name`, with one of `BIASES`."""
    generator = np.random.default_rng([seed, dimension])
    noise = generator.normal(size=(draw_count, dimension))
    # A first-order autoregression with coefficient 0.9, whose marginals are standard normal.
    stationary_chain = lfilter([0.19**0.5], [1, -0.9], noise, axis=0)
    match bias:
        case "burn-in":
            offsets = 30 * np.exp(-25 * np.arange(draw_count) / draw_count)
            chain = stationary_chain + offsets[:, None]
        case "tempered":
            chain = 1.5 * stationary_chain
        case "step size":
            # Unadjusted Langevin dynamics with a step size of 1/2, whose variance is 4/3.
            chain = lfilter([1], [1, -0.5], noise, axis=0)
        case _:
            raise ValueError(f"bias={bias!r} is not one of {BIASES}.")
    return _transform_normals(name, chain, generator)


def compute_scores(name: str, points: np.ndarray) -> np.ndarray:
    """Return the gradient of the log density of the distribution `name` at each point."""
    dimension = points.shape[1]
    match name:
        case "Gaussian":
            return -points
        case "correlated":
            return -points @ np.linalg.inv(_build_correlation_matrix(dimension))
        case "funnel":
            log_scale = points[:, :1]
            other_scores = -points[:, 1:] * np.exp(-2 * log_scale)
            squared_norm = -np.sum(other_scores * points[:, 1:], axis=1, keepdims=True)
            return np.hstack([-log_scale + squared_norm - (dimension - 1), other_scores])
        case "Student t":
            squared_norm = np.sum(points**2, axis=1, keepdims=True)
            numerator = -(_DEGREES_OF_FREEDOM + dimension) * points
            return numerator / (_DEGREES_OF_FREEDOM + squared_norm)
        case "skewed":
            return _GAMMA_SHAPE - np.exp(points)
        case "two modes":
            prior_log_odds = np.log(_SECOND_MODE_PROBABILITY / (1 - _SECOND_MODE_PROBABILITY))
            log_likelihood_ratio = _SECOND_MODE_OFFSET * (points[:, 0] - _SECOND_MODE_OFFSET / 2)
            scores = -points
            scores[:, 0] += _SECOND_MODE_OFFSET * expit(prior_log_odds + log_likelihood_ratio)
            return scores
    raise ValueError(f"name={name!r} is not one of {NAMES}.")


def _transform_normals(
    name: str, normals: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Map standard normal rows to draws of the distribution `name`."""
    draw_count, dimension = normals.shape
    match name:
        case "Gaussian":
            return normals
        case "correlated":
            return normals @ np.linalg.cholesky(_build_correlation_matrix(dimension)).T
        case "funnel":
            log_scale = normals[:, :1]
            return np.hstack([log_scale, normals[:, 1:] * np.exp(log_scale)])
        case "Student t":
            chi_squares = generator.chisquare(_DEGREES_OF_FREEDOM, (draw_count, 1))
            return normals / np.sqrt(chi_squares / _DEGREES_OF_FREEDOM)
        case "skewed":
            # The log of a gamma variable. Interpolation avoids a slow `ppf` for each draw.
            grid = np.linspace(-8, 8, 4001)
            return np.interp(normals, grid, np.log(gamma.ppf(ndtr(grid), _GAMMA_SHAPE)))
        case "two modes":
            is_second_mode = generator.random(draw_count) < _SECOND_MODE_PROBABILITY
            points = normals.copy()
            points[:, 0] += _SECOND_MODE_OFFSET * is_second_mode
            return points
    raise ValueError(f"name={name!r} is not one of {NAMES}.")


def _build_correlation_matrix(dimension: int) -> np.ndarray:
    return np.where(np.eye(dimension), 1, _CORRELATION)
