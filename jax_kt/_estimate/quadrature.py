"""Nodes for integrating one surrogate over the draws that were not run.

On a long sample they are a stratified subset, which is only as large as the surrogate's own
accuracy warrants.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt16

from .kernel import factorise_gram, invert_factor
from .model import Model, OutputGroup, count_nodes
from .nodes import Nodes, select_nodes
from .population import Population
from .strata import find_sorting_plane, sort_draws
from .threads import map_in_threads
from .tuning import subsample_outputs

# The most kernel evaluations, and the most predictions, for all outputs' means together.
_EVALUATION_BUDGET = 2**26
_PREDICTION_BUDGET = 2**27
# A subset's predictions have a lower budget, which may leave it with this many nodes.
_SUBSET_PREDICTION_BUDGET = 2**23
_WIDE_NODE_COUNT = 4096
_PILOT_NODE_COUNT = 1024
# There are at least this many nodes, and as many as this number of kernel evaluations covers.
_MIN_NODE_COUNT = 1024
_MIN_EVALUATIONS = 2**24
# The sampling error should be below this fraction of the error of the surrogate's mean, or else
# below this fraction of the output's sd.
_RELATIVE_TOLERANCE = 0.15
_ABSOLUTE_TOLERANCE = 1.5e-4
# Products of coordinates are controls up to this dimension. Beyond it, only squares are.
_MAX_PRODUCT_DIMENSION = 12
_MIN_NODES_PER_CONTROL = 8
# Controls are functions of clipped coordinates, so that no single draw dominates them.
_CONTROL_BOUND = 5


class Controls(NamedTuple):
    """Polynomials whose weighted sums over the nodes match those over all draws.

    Attributes:
        difference_scales: Those of the nodes, before their weights were adjusted.
        differences: Orthonormal combinations of the controls' differences between the nodes.
    """

    difference_scales: Float[np.ndarray, " gaps"]
    differences: Float[np.ndarray, "controls gaps"]

    def compute_sampling_variance(self, values: Float[np.ndarray, " m"]) -> float:
        """That of the weighted sum of `values`, for the part that the controls do not explain."""
        differences = self.difference_scales * np.diff(values)
        norm = float(np.linalg.norm(differences)) + 1e-300
        explained = self.differences @ (differences / norm).astype(np.float32)
        # Fitting the controls both hides some of the variance and adds to it.
        factor = 1 + 3 * len(explained) / max(len(differences), 1)
        return factor * norm**2 * max(1 - float(explained @ explained), 0)


class Trend(NamedTuple):
    """A linear approximation of the surrogate, and its variance inflation over the sample."""

    node_values: Float[np.ndarray, " m"]
    inflation: float


class Quadrature(NamedTuple):
    """`controls` and `trend` are None if every remaining draw of positive weight is a node."""

    nodes: Nodes
    controls: Controls | None = None
    trend: Trend | None = None

    def compute_sampling_variance(self, values: Float[np.ndarray, " m"]) -> float:
        return 0.0 if self.controls is None else self.controls.compute_sampling_variance(values)

    def compute_inflation(self, model: Model, values: Float[np.ndarray, " m"]) -> float:
        """The variance inflation over the sample of a function that has `values` at the nodes."""
        population = model.population
        weights = self.nodes.weights
        if not len(values):
            return population.typical_inflation
        deviations = values - weights @ values / weights.sum()
        if self.trend is None:
            # The few draws that were run count as average ones.
            series = np.zeros((1, len(population.weights)))
            series[0, self.nodes.indices] = deviations
            return population.compute_inflation(series)
        trend = self.trend.node_values - weights @ self.trend.node_values / weights.sum()
        variances = abs(weights @ trend**2) * abs(weights @ deviations**2)
        explained = min((weights @ (trend * deviations)) ** 2 / max(variances, 1e-300), 1)
        return explained * self.trend.inflation + (1 - explained) * population.typical_inflation


class _SampleScan(NamedTuple):
    """What one pass over the sample gives: the controls' sums, and two rows for each group."""

    control_sums: Float[np.ndarray, " controls"]
    keys: UInt16[np.ndarray, "groups n"]
    trends: Float[np.ndarray, "groups n"]


def build_quadratures(model: Model) -> list[Quadrature]:
    """One for each of the model's groups."""
    population = model.population
    weights = model.runs.remaining_weights
    draw_count = int(np.count_nonzero(weights))
    budget = _EVALUATION_BUDGET // len(model.groups)
    max_count = count_nodes(model, budget, _PREDICTION_BUDGET)
    affordable_count = min(max_count, budget // len(model.runs.indices))
    min_count = max(
        _MIN_EVALUATIONS // (len(model.groups) * len(model.runs.indices)), _MIN_NODE_COUNT
    )
    if draw_count <= max(affordable_count, _MIN_NODE_COUNT):
        return [Quadrature(select_nodes(weights, draw_count))] * len(model.groups)
    max_count = min(max_count, max(_SUBSET_PREDICTION_BUDGET // len(model.units), _WIDE_NODE_COUNT))
    scan = _scan_sample(model)

    def build_quadrature(index: int) -> Quadrature:
        ordering = sort_draws(scan.keys[index], weights)
        pilot = ordering.select_nodes(weights, _PILOT_NODE_COUNT)
        pilot_controls = _calibrate_nodes(population, pilot, scan.control_sums)[1]
        count = _count_required_nodes(model, model.groups[index], pilot, pilot_controls)
        if draw_count <= min(2 * count, max_count):
            return Quadrature(select_nodes(weights, draw_count))
        nodes = ordering.select_nodes(weights, int(np.clip(count, min_count, max_count)))
        nodes, controls = _calibrate_nodes(population, nodes, scan.control_sums)
        trend = scan.trends[index]
        inflation = population.compute_inflation(trend[None])
        return Quadrature(nodes, controls, Trend(trend[nodes.indices].astype(float), inflation))

    return map_in_threads(build_quadrature, range(len(model.groups)))


def _scan_sample(model: Model) -> _SampleScan:
    population = model.population
    weights = model.runs.remaining_weights
    planes = map_in_threads(find_sorting_plane, model.groups)
    slopes = np.array([_fit_trend(model, group) for group in model.groups], np.float32)
    keys = np.empty((len(planes), len(weights)), np.uint16)
    trends = np.empty(keys.shape, np.float32)
    plain_coordinates = population.all_coordinates[0]
    all_coordinates = [plain_coordinates, *(group.surrogate.coordinates for group in model.groups)]
    distinct_coordinates = {id(coordinates): coordinates for coordinates in all_coordinates}

    def scan_block(block: slice) -> Float[np.ndarray, " controls"]:
        rows = population.read_rows(block)
        points = {key: each.transform_rows(rows) for key, each in distinct_coordinates.items()}
        columns = {key: each.T.astype(np.float32, order="C") for key, each in points.items()}
        for index, group in enumerate(model.groups):
            keys[index, block] = planes[index].compute_keys(
                columns[id(group.surrogate.coordinates)]
            )
        trends[:, block] = slopes @ columns[id(plain_coordinates)]
        return _sum_controls(points[id(plain_coordinates)], weights[block])

    control_sums = np.sum(map_in_threads(scan_block, population.list_blocks()), axis=0)
    return _SampleScan(control_sums, keys, trends)


def _count_required_nodes(
    model: Model, group: OutputGroup, pilot: Nodes, controls: Controls
) -> float:
    """The number that meets the tolerances, if the variance falls in proportion to the count."""
    members = subsample_outputs(np.arange(len(group.outputs)))
    all_means = group.surrogate.predict_means(model.population.read_rows(pilot.indices), members)
    ratios = []
    for member, means in zip(members, all_means.T, strict=True):
        output = group.outputs[member]
        residuals = output.values - output.compute_values(output.left_out)
        tolerated_variance = _RELATIVE_TOLERANCE**2 * np.mean(residuals**2) / len(residuals)
        tolerated_variance += _ABSOLUTE_TOLERANCE**2 * output.values.var()
        variance = controls.compute_sampling_variance(output.compute_values(means))
        ratios.append(variance / tolerated_variance)
    return _PILOT_NODE_COUNT * max(ratios)


def _fit_trend(model: Model, group: OutputGroup) -> Float[np.ndarray, " d"]:
    """The slopes of a ridge regression of the group's middle output on the coordinates."""
    points = model.population.all_coordinates[0].transform_rows(model.runs.rows)
    points -= points.mean(axis=0)
    latent = group.outputs[len(group.outputs) // 2].latent
    standardised = (latent - latent.mean()) / latent.std()
    return np.linalg.solve(points.T @ points + np.eye(points.shape[1]), points.T @ standardised)


def _compute_controls(points: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "controls n"]:
    """The coordinates, and then their products."""
    columns = np.ascontiguousarray(points.T).clip(-_CONTROL_BOUND, _CONTROL_BOUND)
    if len(columns) > _MAX_PRODUCT_DIMENSION:
        return np.concatenate([columns, columns**2])
    products = [column * columns[index:] for index, column in enumerate(columns)]
    return np.concatenate([columns, *products])


def _sum_controls(
    points: Float[np.ndarray, "n d"], weights: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " controls"]:
    """The weighted sum of `_compute_controls`, without forming the products of each row."""
    points = points.clip(-_CONTROL_BOUND, _CONTROL_BOUND)
    if points.shape[1] > _MAX_PRODUCT_DIMENSION:
        return np.concatenate([weights @ points, weights @ points**2])
    products = (points.T * weights) @ points
    return np.concatenate([weights @ points, products[np.triu_indices(len(products))]])


def _calibrate_nodes(
    population: Population, nodes: Nodes, control_sums: Float[np.ndarray, " controls"]
) -> tuple[Nodes, Controls]:
    """Move weight between neighbouring nodes until the controls have `control_sums`.

    That amounts to a regression on the controls' differences, which leaves alone what the strata
    already explain.
    """
    points = population.all_coordinates[0].transform_rows(population.read_rows(nodes.indices))
    used = slice(len(points) // _MIN_NODES_PER_CONTROL + 1)
    controls = _compute_controls(points)[used]
    scales = nodes.difference_scales
    differences = scales * np.diff(controls)
    # The ridge keeps collinear controls, and those that few nodes reach, from counting.
    ridge = 1e-4 * float(scales @ scales) + 1e-20
    inverse_factor = invert_factor(factorise_gram(differences @ differences.T, ridge))
    shortfall = inverse_factor @ (control_sums[used] - controls @ nodes.weights)
    differences = inverse_factor @ differences
    transfers = scales * (shortfall @ differences)
    weights = nodes.weights - np.diff(transfers, prepend=0, append=0)
    return nodes._replace(weights=weights), Controls(scales, differences.astype(np.float32))
