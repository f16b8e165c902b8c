"""Simulators from engineering and epidemiology, each with the distribution of its inputs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

InputSampler = Callable[[np.random.Generator, int], np.ndarray]


class Simulator(NamedTuple):
    """`failure_threshold` is that of the literature, if the simulator has one."""

    draw_inputs: InputSampler
    compute_output: Callable[[np.ndarray], np.ndarray]
    run_count: int
    failure_threshold: float | None = None


def make_normal(means: list[float], sds: list[float] | float) -> InputSampler:
    return lambda generator, count: generator.normal(means, sds, (count, len(means)))


def make_uniform(lower: list[float], upper: list[float]) -> InputSampler:
    return lambda generator, count: generator.uniform(lower, upper, (count, len(lower)))


def compute_four_branches(x: np.ndarray) -> np.ndarray:
    """Minus the limit state of a series system, which fails in four separate regions."""
    difference = x[:, 0] - x[:, 1]
    curved = abs(x.sum(axis=1)) / 2**0.5 - 3 - 0.1 * difference**2
    return np.maximum(curved, abs(difference) - 6 / 2**0.5)


def compute_oscillator(x: np.ndarray) -> np.ndarray:
    """How far an undamped oscillator's displacement under a pulse exceeds its limit."""
    mass, first_stiffness, second_stiffness, yield_point, force, duration = x.T
    stiffness = first_stiffness + second_stiffness
    phase = np.sqrt(stiffness / mass) * duration / 2
    return abs(2 * force / stiffness * np.sin(phase)) - 3 * yield_point


def compute_wing_weight(x: np.ndarray) -> np.ndarray:
    area, fuel, aspect, sweep, pressure, taper, thickness, load, gross_weight, paint = x.T
    cosine = np.cos(np.radians(sweep))
    weight = 0.036 * area**0.758 * fuel**0.0035 * (aspect / cosine**2) ** 0.6 * pressure**0.006
    weight *= taper**0.04 * (100 * thickness / cosine) ** -0.3 * (load * gross_weight) ** 0.49
    return weight + area * paint


def compute_noisy_wing_weight(x: np.ndarray) -> np.ndarray:
    """The noise has 20% of the output's standard deviation."""
    weight = compute_wing_weight(x)
    return weight + 0.2 * weight.std() * np.random.default_rng(0).normal(size=len(x))


def compute_project_duration(x: np.ndarray) -> np.ndarray:
    """The longest path through a network of eight tasks, which has a kink where paths tie."""
    paths = [(0, 1, 2), (0, 3, 7), (4, 5, 7), (4, 6, 2)]
    return np.max([x[:, path].sum(axis=1) for path in paths], axis=0)


def compute_epidemic_peak(x: np.ndarray) -> np.ndarray:
    """The peak hospital load of an SIR model with four age groups and a temporary lockdown."""
    susceptibility, infectivity, recovery, severity, seeds, common = np.split(x.T, 6)
    transmission, lockdown_day, lockdown_effect, reopening_day = common
    infected = 1e-3 * seeds
    susceptible = 1 - infected
    peak = np.zeros(len(x))
    for day in range(0, 200, 2):
        is_locked = np.tanh((day - 25 * lockdown_day) / 5) - np.tanh((day - 70 * reopening_day) / 5)
        contacts = 0.3 * transmission * np.exp(-0.35 * lockdown_effect * is_locked)
        force = contacts * susceptibility * np.mean(infectivity * infected, axis=0)
        infections = susceptible * -np.expm1(-2 * force)
        susceptible = susceptible - infections
        infected = infected * np.exp(-0.3 * recovery) + infections
        peak = np.maximum(peak, np.array([1, 2, 5, 12]) @ (severity * infected))
    return peak


def compute_beam_deflection(x: np.ndarray) -> np.ndarray:
    """A tapered cantilever's tip deflection, from ten segments' widths, heights and loads."""
    widths, heights, loads = np.split(x, 3, axis=1)
    positions = np.arange(10) + 0.5
    lever_arms = (positions[:, None] + 0.5 - positions).clip(min=0)
    moments = loads @ lever_arms
    stiffnesses = widths * (heights * np.linspace(1, 0.3, 10)) ** 3
    return (moments / stiffnesses) @ positions[::-1]


_WING_INPUTS = make_uniform(
    [150, 220, 6, -10, 16, 0.5, 0.08, 2.5, 1700, 0.025],
    [200, 300, 10, 10, 45, 1, 0.18, 6, 2500, 0.08],
)
SIMULATORS = {
    "four-branch system": Simulator(make_normal([0, 0], 1), compute_four_branches, 126, 0),
    "oscillator": Simulator(
        make_normal([1, 1, 0.1, 0.5, 1, 1], [0.05, 0.1, 0.01, 0.05, 0.2, 0.2]),
        compute_oscillator,
        run_count=58,
        failure_threshold=0,
    ),
    "project network, kinked": Simulator(
        lambda generator, count: generator.gamma(8, size=(count, 8)), compute_project_duration, 100
    ),
    "wing weight": Simulator(_WING_INPUTS, compute_wing_weight, 100),
    "wing weight, 20% noise": Simulator(_WING_INPUTS, compute_noisy_wing_weight, 100),
    "epidemic peak": Simulator(
        lambda generator, count: generator.lognormal(0, 0.15, (count, 24)),
        compute_epidemic_peak,
        run_count=200,
    ),
    "stepped beam": Simulator(
        lambda generator, count: generator.lognormal(
            0, np.repeat([0.1, 0.1, 0.3], 10), (count, 30)
        ),
        compute_beam_deflection,
        run_count=200,
    ),
}
