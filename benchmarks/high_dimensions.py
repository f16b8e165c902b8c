"""The gain of a default coreset in its worst family of integrands, as the dimension grows."""

from .common.distributions import draw_exact_sample
from .common.selectors import select_with_thin
from .common.tables import write_table
from .integration_errors import build_problem, compute_gains

DRAW_COUNT = 5000
SEED_COUNT = 3
DISTRIBUTION_NAMES = ["Gaussian", "funnel", "Student t", "correlated"]
# The default kernel changes its construction above 128 dimensions.
DIMENSIONS = [2, 30, 128, 129, 600]


def measure_errors() -> None:
    rows = [
        [dimension, *(compute_worst_gain(name, dimension) for name in DISTRIBUTION_NAMES)]
        for dimension in DIMENSIONS
    ]
    write_table("by dimension", ["d", *DISTRIBUTION_NAMES], rows)


def compute_worst_gain(name: str, dimension: int) -> float:
    problem = build_problem(draw_exact_sample(name, DRAW_COUNT, dimension, seed=2))
    return compute_gains(select_with_thin, problem, seed_count=SEED_COUNT).min()
