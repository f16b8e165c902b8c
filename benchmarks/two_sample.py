"""The level, power and time of `two_sample_test`, compared with goodpoints' `ctt`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy.signal import lfilter

import jax_kt as kt

from .common.tables import write_table
from .common.timing import time_call

DIMENSION = 5
CHAIN_TRIAL_COUNT = 200

Sampler = Callable[[np.random.Generator], np.ndarray]


class IndependentCase(NamedTuple):
    """Two normal samples. `shift` is added to each coordinate of the second."""

    x_count: int
    y_count: int
    shift: float
    trial_count: int

    @property
    def label(self) -> str:
        return f"{self.x_count:,} and {self.y_count:,}"

    def draw_samples(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        generator = np.random.default_rng([self.x_count, seed])
        x = generator.normal(size=(self.x_count, DIMENSION))
        y = generator.normal(size=(self.y_count, DIMENSION)) + self.shift
        return x, y


class ChainCase(NamedTuple):
    """Without `draw_y`, both chains come from `draw_x`."""

    draw_x: Sampler
    draw_y: Sampler | None = None


def draw_chain(
    generator: np.random.Generator,
    draw_count: int,
    rho: float,
    dimension: int = DIMENSION,
    shift: float = 0.0,
) -> np.ndarray:
    """Return a stationary chain with autocorrelation `rho` and marginals N(`shift`, 1)."""
    noise = generator.normal(size=(draw_count, dimension))
    noise[1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], noise, axis=0) + shift


def make_sampler(draw_count: int, rho: float, shift: float = 0.0) -> Sampler:
    return partial(draw_chain, draw_count=draw_count, rho=rho, shift=shift)


def draw_one_slow_coordinate(generator: np.random.Generator) -> np.ndarray:
    slow_coordinate = draw_chain(generator, 2000, rho=0.9, dimension=1)
    other_coordinates = draw_chain(generator, 2000, rho=0, dimension=DIMENSION - 1)
    return np.hstack([slow_coordinate, other_coordinates])


def draw_with_rejections(generator: np.random.Generator) -> np.ndarray:
    proposals = draw_chain(generator, 2000, rho=0)
    is_accepted = generator.random(2000) < 0.1
    return proposals[np.cumsum(is_accepted)]


def draw_interleaved_chains(generator: np.random.Generator) -> np.ndarray:
    return draw_chain(generator, 250, rho=0.5, dimension=8 * DIMENSION).reshape(-1, DIMENSION)


INDEPENDENT_CASES = [
    IndependentCase(5000, 3001, shift=0.0, trial_count=200),
    IndependentCase(5000, 3001, shift=0.05, trial_count=100),
    IndependentCase(2**15, 2**15, shift=0.014, trial_count=50),
]
CHAIN_CASES = {
    "independent, 30 draws": ChainCase(make_sampler(30, rho=0)),
    "rho 0.5, 30 draws": ChainCase(make_sampler(30, rho=0.5)),
    "rho 0.2, 100 draws": ChainCase(make_sampler(100, rho=0.2)),
    "rho 0.9, 30 draws": ChainCase(make_sampler(30, rho=0.9)),
    "rho 0.9, 2,000 draws": ChainCase(make_sampler(2000, rho=0.9)),
    "rho 0.9 against independent, 2,000 draws": ChainCase(
        make_sampler(2000, rho=0.9), make_sampler(2000, rho=0)
    ),
    "rho 0.9 in one coordinate": ChainCase(draw_one_slow_coordinate),
    "90% of proposals rejected": ChainCase(draw_with_rejections),
    "rho 0.5, 8 chains of 250, interleaved": ChainCase(draw_interleaved_chains),
    "rho 0.9, 2,000 draws, shifted by 0.25": ChainCase(
        make_sampler(2000, rho=0.9), make_sampler(2000, rho=0.9, shift=0.25)
    ),
}


def measure_times() -> None:
    rows = []
    # The shift does not affect the time, so each pair of sizes is timed once.
    for label, case in {case.label: case for case in INDEPENDENT_CASES}.items():
        x, y = case.draw_samples(seed=0)
        timing = time_call(partial(run_jax_kt_test, x, y, seed=0), warm_count=5)
        peer_timing = time_call(partial(run_goodpoints_test, x, y, seed=0), warm_count=5)
        speedup = peer_timing.warm_seconds / timing.warm_seconds
        rows.append([label, timing.first_seconds, timing.warm_seconds, speedup])
    write_table("two-sample times", ["sizes", "first call, s", "warm, s", "times faster"], rows)


def measure_errors() -> None:
    measure_independent_samples()
    measure_chains()


def measure_independent_samples() -> None:
    rows = []
    for case in INDEPENDENT_CASES:
        rejections = []
        for seed in range(case.trial_count):
            x, y = case.draw_samples(seed)
            rejections.append([run_jax_kt_test(x, y, seed), run_goodpoints_test(x, y, seed)])
        rows.append([case.label, case.shift, case.trial_count, *np.mean(rejections, axis=0)])
    write_table("two samples", ["sizes", "shift", "trials", "rejected", "`ctt` rejected"], rows)


def measure_chains() -> None:
    rows = []
    for case_index, (name, case) in enumerate(CHAIN_CASES.items()):
        rejection_count = 0
        error_count = 0
        for seed in range(CHAIN_TRIAL_COUNT):
            generator = np.random.default_rng([case_index, seed])
            x = case.draw_x(generator)
            y = (case.draw_y or case.draw_x)(generator)
            try:
                rejection_count += run_jax_kt_test(x, y, seed)
            except ValueError:
                # The chains are too short for their autocorrelation.
                error_count += 1
        rows.append([name, rejection_count / CHAIN_TRIAL_COUNT, error_count / CHAIN_TRIAL_COUNT])
    write_table("two chains", ["samples", "rejected", "too short to test"], rows)


def run_jax_kt_test(x: np.ndarray, y: np.ndarray, seed: int) -> bool:
    return bool(kt.two_sample_test(jax.random.key(seed), x, y).reject)


def run_goodpoints_test(x: np.ndarray, y: np.ndarray, seed: int) -> bool:
    from goodpoints.ctt import ctt

    # This is about the bandwidth that `two_sample_test` chooses.
    bandwidth = (4 * DIMENSION) ** 0.5
    return ctt(x, y, g=2, lam=bandwidth, null_seed=seed, statistic_seed=seed).rejects
