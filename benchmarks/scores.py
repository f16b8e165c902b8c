"""The error of `thin` with scores, against the distribution and not the sample."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.stats import gmean

from .common import distributions
from .common.integrands import Integrands
from .common.lotka_volterra import LotkaVolterraPosterior
from .common.selectors import get_cached_peer_errors, select_with_thin
from .common.tables import write_table

DRAW_COUNT = 10_000
REFERENCE_DRAW_COUNT = 100_000
SEED_COUNT = 2
# The family "radius" is a single function, so a ratio of its errors needs more seeds.
EXACT_SEED_COUNT = 10
BIASED_CHAIN_SIZE = 200
# The dimension and the coreset's size, for exact draws.
EXACT_SHAPES = [(2, 1000), (10, 200), (50, 30)]


class Chain(NamedTuple):
    draws: np.ndarray
    scores: np.ndarray


class BiasedProblem(NamedTuple):
    """The integrands of the true distribution, and one biased chain for each seed."""

    integrands: Integrands
    chains: list[Chain]


def measure_errors() -> None:
    measure_exact_draws()
    measure_biased_chains()


def measure_exact_draws() -> None:
    """Check what scores cost when the sample has no bias to remove."""
    rows = []
    for dimension, size in EXACT_SHAPES:
        error_ratios = [compute_error_ratios(name, dimension, size) for name in distributions.NAMES]
        family_ratios = gmean(error_ratios)
        rows.append([dimension, size, gmean(family_ratios), family_ratios.max()])
    write_table("exact draws", ["d", "size", "all families", "worst family"], rows)


def compute_error_ratios(name: str, dimension: int, size: int) -> np.ndarray:
    """Return each family's error with scores, divided by its error without them."""
    sets_with_scores = []
    sets_without_scores = []
    for seed in range(EXACT_SEED_COUNT):
        draws = distributions.draw_exact_sample(name, DRAW_COUNT, dimension, seed)
        scores = distributions.compute_scores(name, draws)
        sets_with_scores.append(draws[select_with_thin(draws, size, seed, scores=scores)])
        sets_without_scores.append(draws[select_with_thin(draws, size, seed)])
    integrands = build_true_integrands(name, dimension)
    return np.sqrt(
        integrands.compute_squared_errors(sets_with_scores)
        / integrands.compute_squared_errors(sets_without_scores)
    )


def measure_biased_chains() -> None:
    problems = build_biased_problems()

    def compute_gains(select: Callable[[Chain, int], np.ndarray]) -> np.ndarray:
        gains = []
        for problem in problems.values():
            point_sets = [
                chain.draws[select(chain, seed)] for seed, chain in enumerate(problem.chains)
            ]
            gains.append(gmean(problem.integrands.compute_gains(point_sets)))
        return np.array(gains)

    columns = {"jax_kt": compute_gains(select_with_scores)}
    peers = {"stein-thinning": select_with_stein_thinning, "kernax": select_with_kernax}
    for package, select in peers.items():
        columns[package] = get_cached_peer_errors(
            f"scores, {package}", package, SEED_COUNT, partial(compute_gains, select)
        )
    rows = list(zip(problems, *columns.values(), strict=True))
    write_table("biased chains", ["chain", *columns], rows)


def build_biased_problems() -> dict[str, BiasedProblem]:
    problems = {}
    for name, dimension in [("Gaussian", 2), ("correlated", 10)]:
        for bias in distributions.BIASES:
            chains = []
            for seed in range(SEED_COUNT):
                draws = distributions.draw_biased_chain(name, bias, DRAW_COUNT, dimension, seed)
                chains.append(Chain(draws, distributions.compute_scores(name, draws)))
            integrands = build_true_integrands(name, dimension)
            problems[f"{name}, d={dimension}, {bias}"] = BiasedProblem(integrands, chains)

    posterior = LotkaVolterraPosterior()
    integrands = Integrands(*posterior.draw_importance_sample(2 * REFERENCE_DRAW_COUNT))
    for bias in distributions.BIASES:
        chains = [
            Chain(*posterior.draw_biased_chain(bias, DRAW_COUNT, seed))
            for seed in range(SEED_COUNT)
        ]
        problems[f"Lotka-Volterra, {bias}"] = BiasedProblem(integrands, chains)
    return problems


@cache
def build_true_integrands(name: str, dimension: int) -> Integrands:
    reference = distributions.draw_exact_sample(name, REFERENCE_DRAW_COUNT, dimension, seed=10**6)
    return Integrands(reference)


def select_with_scores(chain: Chain, seed: int) -> np.ndarray:
    return select_with_thin(chain.draws, BIASED_CHAIN_SIZE, seed, scores=chain.scores)


def select_with_stein_thinning(chain: Chain, seed: int) -> np.ndarray:
    from stein_thinning.thinning import thin

    return thin(chain.draws, chain.scores, BIASED_CHAIN_SIZE, preconditioner="med")


def select_with_kernax(chain: Chain, seed: int) -> np.ndarray:
    from kernax import SteinThinning

    select = SteinThinning(jnp.asarray(chain.draws), jnp.asarray(chain.scores))
    return np.asarray(select(BIASED_CHAIN_SIZE))
