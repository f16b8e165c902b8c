"""Samples whose Monte Carlo error is known. Their coordinates are standard normal."""

import numpy as np
from scipy import signal


def draw_chain(generator, correlation, shape):
    """Stationary AR(1) chains along the first axis."""
    noise = generator.normal(size=shape)
    noise[1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=0)


def draw_resampled(generator, distinct_count, shape):
    """Rows that are drawn with replacement from `distinct_count` independent ones."""
    particles = generator.normal(size=(distinct_count, *shape[1:]))
    return particles[generator.integers(distinct_count, size=shape[0])]


def draw_nested_run(generator, live_count, shape):
    """The dead points of nested sampling from a ball, in order of likelihood, and their weights."""
    draw_count, dimension = shape
    log_volumes = -np.cumsum(generator.exponential(size=draw_count)) / live_count
    radii = 30 * np.exp(log_volumes / dimension)
    directions = generator.normal(size=shape)
    draws = directions * (radii / np.linalg.norm(directions, axis=1))[:, None]
    return draws, np.exp(-(radii**2) / 2 - np.arange(draw_count) / live_count)


def draw_ensemble(generator, shape):
    """Walkers of the stretch move, with axes (ensemble, step, walker, coordinate)."""
    ensemble_count, step_count, walker_count, dimension = shape
    move_shape = (ensemble_count, walker_count // 2, 1)
    halves = generator.normal(size=(2, *move_shape[:2], dimension))
    steps = []
    for _ in range(step_count):
        for current, others in (halves, halves[::-1]):
            partner_indices = generator.integers(walker_count // 2, size=move_shape)
            partners = np.take_along_axis(others, partner_indices, axis=1)
            stretches = (1 + generator.random(move_shape)) ** 2 / 2
            proposals = partners + stretches * (current - partners)
            log_ratios = (current**2 - proposals**2).sum(axis=2, keepdims=True) / 2
            is_accepted = generator.random(move_shape) < stretches ** (dimension - 1) * np.exp(
                log_ratios
            )
            current[:] = np.where(is_accepted, proposals, current)
        steps.append(np.concatenate(halves, axis=1))
    return np.stack(steps, axis=1)
