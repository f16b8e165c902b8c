"""jax_kt and its peers behind one signature, and a cache of the peers' errors."""

import json
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
from scipy.spatial import KDTree

import jax_kt as kt

from .datasets import standardise_points
from .tables import PROJECT_ROOT, acquire_file_lock

PEER_ERRORS_PATH = PROJECT_ROOT / "benchmarks" / "peers.json"

# Maps float64 points, a size and a seed to the indices of the selected points.
Selector = Callable[[np.ndarray, int, int], np.ndarray]


def select_with_thin(points: np.ndarray, size: int, seed: int, **options: Any) -> np.ndarray:
    return np.asarray(kt.thin(jax.random.key(seed), points, size, **options).indices)


def select_with_standard_thinning(points: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Take evenly spaced rows after a shuffle, as the rows are in no meaningful order."""
    return np.random.default_rng(seed).permutation(len(points))[:: len(points) // size]


def select_with_goodpoints(
    points: np.ndarray, size: int, seed: int, *, bandwidth: float = 1.0, g: int = 4, **options: int
) -> np.ndarray:
    """Run Compress++ with a Gaussian kernel. It returns sqrt(n) points, for n a power of 4."""
    from goodpoints.compress import compresspp_kt

    if size**2 != len(points):
        raise ValueError(f"size={size} must be the square root of the {len(points)} points.")
    kernel_parameters = np.array([2 * bandwidth**2])
    return compresspp_kt(points, b"gaussian", kernel_parameters, g=g, seed=seed, **options)


@partial(jax.jit, static_argnames="size")
def select_with_coreax_herding(points: np.ndarray, size: int, seed: int) -> jax.Array:
    """Run one pass of herding, which is deterministic, with a Gaussian kernel of bandwidth 1."""
    from coreax import Data, kernels, solvers

    solver = solvers.KernelHerding(size, kernels.SquaredExponentialKernel(1.0), block_size=512)
    coreset, _ = solver.reduce(Data(points))
    return coreset.unweighted_indices


@partial(jax.jit, static_argnames="size")
def select_with_iterative_herding(points: np.ndarray, size: int, seed: int) -> jax.Array:
    """Run coreax's probabilistic iterative herding with a Gaussian kernel of bandwidth 1.

    With this cubic schedule, it has the lowest MMD of any method in coreax's own benchmark.
    """
    from coreax import Data, kernels, solvers

    solver = solvers.KernelHerding(
        coreset_size=size,
        kernel=kernels.SquaredExponentialKernel(1.0),
        block_size=512,
        probabilistic=True,
        random_key=jax.random.key(seed),
    )
    temperatures = 1 / jax.numpy.linspace(10, 100, 10) ** 3
    coreset, _ = solver.reduce_iterative(
        Data(points), num_iterations=len(temperatures), t_schedule=temperatures
    )
    return coreset.unweighted_indices


def select_with_twinning(points: np.ndarray, size: int, seed: int) -> np.ndarray:
    """twinning is deterministic but for its starting row, whose index is `seed`."""
    from twinning import twin

    return twin(points, len(points) // size, u1=seed)


def select_with_k_means(points: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Select the point nearest to each cluster centre."""
    from sklearn.cluster import KMeans

    centres = KMeans(size, random_state=seed).fit(points).cluster_centers_
    _, indices = KDTree(points).query(centres)
    return indices


def standardise_input(select: Selector) -> Selector:
    """Wrap a peer so that it gets shuffled, standardised points whose median distance is 1."""

    def select_from_standardised(points: np.ndarray, size: int, seed: int) -> np.ndarray:
        order = np.random.default_rng(seed).permutation(len(points))
        dataset = standardise_points(points[order])
        return order[np.asarray(select(dataset.points / dataset.bandwidth, size, seed))]

    return select_from_standardised


def get_cached_peer_errors(
    name: str, package: str, seed_count: int, measure: Callable[[], np.ndarray]
) -> np.ndarray:
    """Return the record `name` of peers.json. Times are never cached.

    `measure` fills the record if it is missing, or is for another version of `package` or another
    `seed_count`.
    """
    origin = f"{package} {version(package)}, seeds 0 to {seed_count - 1}"
    with acquire_file_lock(PEER_ERRORS_PATH):
        record = json.loads(PEER_ERRORS_PATH.read_text()).get(name)
    if record is None or record["origin"] != origin:
        record = {"origin": origin, "values": np.round(measure(), 3).tolist()}
        _write_record(name, record)
    return np.array(record["values"])


def _write_record(name: str, record: dict[str, Any]) -> None:
    """Write one record to a line, so that a diff shows which peer changed."""
    with acquire_file_lock(PEER_ERRORS_PATH):
        records = json.loads(PEER_ERRORS_PATH.read_text()) | {name: record}
        lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in records.items()]
        PEER_ERRORS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
