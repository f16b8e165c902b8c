"""The error of averages over a default coreset, compared with the peers'."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy.stats import gmean

import jax_kt as kt

from .common import datasets, selectors
from .common.distributions import draw_exact_sample
from .common.integrands import FAMILIES, Integrands
from .common.selectors import Selector, select_with_thin
from .common.tables import write_table

DRAW_COUNT = 10_000
LONG_DRAW_COUNT = 500_000
SIZE = 200
SEED_COUNT = 4


class Problem(NamedTuple):
    points: np.ndarray
    integrands: Integrands


class Peer(NamedTuple):
    package: str
    select: Selector


def select_256_with_goodpoints(points: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Repeat the points to 4^8 rows, as goodpoints would otherwise return 64, far below `size`."""
    row_indices = np.resize(np.arange(len(points)), 4**8)
    return row_indices[selectors.select_with_goodpoints(points[row_indices], 256, seed, g=3)]


PEERS = {
    "goodpoints": Peer("goodpoints", select_256_with_goodpoints),
    "coreax herding": Peer("coreax", selectors.select_with_coreax_herding),
    "twinning": Peer("twinning", selectors.select_with_twinning),
    "k-means": Peer("scikit-learn", selectors.select_with_k_means),
}


def measure_errors() -> None:
    compare_with_peers()
    measure_variants()


def compare_with_peers() -> None:
    problems = {name: build_problem(points) for name, points in draw_samples().items()}

    # Each array has a row for each problem, and a column for each family.
    gains = {"jax_kt": compute_all_gains(select_with_thin, problems.values())}
    for name, peer in PEERS.items():
        select = selectors.standardise_input(peer.select)
        measure = partial(compute_all_gains, select, problems.values())
        gains[name] = selectors.get_cached_peer_errors(
            f"answers, {name}", peer.package, SEED_COUNT, measure
        )
    gains["standard thinning"] = compute_all_gains(
        selectors.select_with_standard_thinning, problems.values()
    )

    family_gains = np.column_stack([gmean(method_gains) for method_gains in gains.values()])
    rows = [[family, *row] for family, row in zip(FAMILIES, family_gains, strict=True)]
    rows.append(["**all ten families**", *gmean(family_gains)])
    write_table("answers", ["family", *gains], rows)

    rows = [
        [
            name,
            gmean(gains["jax_kt"][index]),
            gains["jax_kt"][index].min(),
            gmean(gains["goodpoints"][index]),
        ]
        for index, name in enumerate(problems)
    ]
    header = ["sample", "all families", "worst family", "goodpoints, all"]
    write_table("by posterior", header, rows)


def measure_variants() -> None:
    """Vary the size, the weights and the input's length, on one distribution."""
    short_problem = build_problem(draw_exact_sample("skewed", DRAW_COUNT, 10, seed=1))
    long_problem = build_problem(draw_exact_sample("skewed", LONG_DRAW_COUNT, 10, seed=1))
    weights = np.random.default_rng(0).lognormal(size=DRAW_COUNT)
    weighted_problem = build_problem(short_problem.points, weights)
    gains = {
        "10,000 to 30": compute_gains(select_with_thin, short_problem, size=30),
        "10,000 to 1,000": compute_gains(select_with_thin, short_problem, size=1000),
        "10,000 weighted draws to 200": compute_gains(
            partial(select_with_thin, weights=weights), weighted_problem
        ),
        "500,000 to 200": compute_gains(select_with_thin, long_problem),
        "500,000 to 200, in a `Stream`": compute_gains(select_with_stream, long_problem),
    }
    rows = [[name, gmean(family_gains), family_gains.min()] for name, family_gains in gains.items()]
    write_table("variants", ["input", "all families", "worst family"], rows)


def draw_samples() -> dict[str, np.ndarray]:
    """Return eleven samples. The peers' cached errors are valid only while these are unchanged."""
    generator = np.random.default_rng(7)
    population_mean = generator.normal(size=(DRAW_COUNT, 1))
    population_sd = generator.lognormal(sigma=0.5, size=(DRAW_COUNT, 1))

    def draw_spike_and_slab(dimension: int) -> np.ndarray:
        slab = generator.normal(size=(DRAW_COUNT, dimension))
        return slab * (generator.random((DRAW_COUNT, dimension)) < 0.4)

    def draw_hierarchical(group_count: int) -> np.ndarray:
        effects = population_mean + population_sd * generator.normal(size=(DRAW_COUNT, group_count))
        return np.hstack([population_mean, population_sd, effects])

    def draw_ill_conditioned_normal(dimension: int) -> np.ndarray:
        normals = generator.normal(size=(DRAW_COUNT, dimension))
        mixing = generator.normal(size=(dimension, dimension)) * np.geomspace(1, 0.03, dimension)
        return normals @ mixing.T

    return {
        "lognormal d=2": generator.lognormal(sigma=2, size=(DRAW_COUNT, 2)),
        "two modes d=2": draw_exact_sample("two modes", DRAW_COUNT, 2, seed=1),
        "pixels d=3": datasets.load_pixels(DRAW_COUNT).points,
        "correlated d=3": draw_exact_sample("correlated", DRAW_COUNT, 3, seed=1),
        "spike and slab d=7": draw_spike_and_slab(7),
        "diamonds d=7": datasets.load_diamonds(DRAW_COUNT).points,
        "funnel d=10": draw_exact_sample("funnel", DRAW_COUNT, 10, seed=1),
        "skewed d=10": draw_exact_sample("skewed", DRAW_COUNT, 10, seed=1),
        "hierarchical d=26": draw_hierarchical(24),
        "regression d=26": draw_ill_conditioned_normal(26),
        "regression d=100": draw_ill_conditioned_normal(100),
    }


def build_problem(points: np.ndarray, weights: np.ndarray | None = None) -> Problem:
    return Problem(points, Integrands(points, weights))


def compute_gains(
    select: Selector, problem: Problem, size: int = SIZE, seed_count: int = SEED_COUNT
) -> np.ndarray:
    """Return the gain in each family, over one coreset for each seed."""
    point_sets = [problem.points[select(problem.points, size, seed)] for seed in range(seed_count)]
    return problem.integrands.compute_gains(point_sets)


def compute_all_gains(select: Selector, problems: Iterable[Problem]) -> np.ndarray:
    return np.array([compute_gains(select, problem) for problem in problems])


def select_with_stream(points: np.ndarray, size: int, seed: int) -> np.ndarray:
    key = jax.random.key(seed)
    _, coreset = kt.Stream(points[:100], size).update(key, points).finish(key)
    return np.asarray(coreset.indices)
