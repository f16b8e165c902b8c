"""Choose the draws whose runs would most reduce the error of an estimate.

Each pick is greedy. The posterior covariance is then conditioned on it, which needs no value, so
the picks of one batch complement each other.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .distribution import Distribution
from .kernel import make_isotropic_kernel
from .model import Model, OutputGroup
from .moments import compute_normal_moments
from .nodes import Nodes, sample_by_density, select_nodes
from .residuals import compute_heavy_tail
from .surrogate import Surrogate, fit_surrogate
from .tuning import subsample_outputs

# The limits on the number of draws that are compared for one batch.
_CANDIDATE_LIMITS = (1000, 2500)
# The draws over which a mean's posterior covariance with each candidate is summed.
_INTEGRATION_NODE_COUNT = 8192
# The probability that is given to a residual more extreme than the runs'. It makes the search
# visit regions that the surrogate believes to be safe on little evidence.
_EXPLORATION = 0.1
# A surrogate that leaves less of the variance unexplained has only rounding errors to reduce.
# Further runs should then look for a feature that no run has shown.
_EXACT_FRACTION = 1e-8
# Up to this many excluded draws are treated as runs whose values are pending.
_MAX_PENDING = 256


@dataclass
class Posterior:
    """A surrogate's joint uncertainty at the candidates, given the picks so far."""

    covariance: Float[np.ndarray, "c c"]
    noise_variances: Float[np.ndarray, " c"]

    @property
    def variances(self) -> Float[np.ndarray, " c"]:
        """Of a run at each candidate. The floor keeps rounding errors from counting as gains."""
        return self.covariance.diagonal().clip(min=0) + self.noise_variances + 1e-9

    def condition_on_pick(self, index: int) -> Float[np.ndarray, " c"]:
        """Returns the coefficients of the regression of each candidate on the pick."""
        # For a nearly exact surrogate, rounding errors can exceed the bound that holds for any
        # covariance. Each further pick would then amplify them.
        variances = self.covariance.diagonal().clip(min=0)
        bounds = np.sqrt(variances * variances[index])
        column = self.covariance[index].clip(-bounds, bounds)
        coefficients = column / self.variances[index]
        self.covariance -= np.outer(coefficients, column)
        return coefficients


@dataclass
class ThresholdCriterion:
    """The reduction in the variance of the draws that may lie on either side of a threshold.

    Attributes:
        importances: The uncertain weight that each candidate represents.
        own_importances: That of the candidate's own draw, which a run there resolves exactly.
    """

    posterior: Posterior
    importances: Float[np.ndarray, " c"]
    own_importances: Float[np.ndarray, " c"]

    def compute_gains(self) -> Float[np.ndarray, " c"]:
        squares = self.posterior.covariance**2
        np.fill_diagonal(squares, 0)
        variances = self.posterior.variances
        return self.importances @ squares / variances + self.own_importances * variances

    def condition_on_pick(self, index: int) -> None:
        self.posterior.condition_on_pick(index)


@dataclass
class MeanCriterion:
    """The reduction in the posterior variance of some means.

    Attributes:
        covariances: Between each candidate and each mean, apart from the candidate's own term.
        own_sensitivities: The derivative of each mean with respect to the candidate's own value.
    """

    posterior: Posterior
    covariances: Float[np.ndarray, "c k"]
    own_sensitivities: Float[np.ndarray, "c k"]

    def compute_gains(self) -> Float[np.ndarray, " c"]:
        variances = self.posterior.variances[:, None]
        covariances = self.covariances + self.own_sensitivities * variances
        return np.sum(covariances**2 / variances, axis=1)

    def condition_on_pick(self, index: int) -> None:
        coefficients = self.posterior.condition_on_pick(index)
        self.covariances -= np.outer(coefficients, self.covariances[index])


Criterion = ThresholdCriterion | MeanCriterion


class Request(NamedTuple):
    """`excluded` lists the draws that must not be suggested, apart from the runs."""

    model: Model
    generator: np.random.Generator
    batch_size: int
    excluded: Int[np.ndarray, " excluded"]


def suggest_for_means(
    request: Request, is_selected: Bool[np.ndarray, " k"]
) -> Int[np.ndarray, " count"]:
    model = request.model
    weights = model.runs.remaining_weights
    candidates = _sample_candidates(request, weights)
    nodes = select_nodes(weights, _INTEGRATION_NODE_COUNT)
    node_rows = model.population.read_rows(nodes.indices)
    rows = model.population.read_rows(candidates.indices)

    def build_criterion(group: OutputGroup, members: Int[np.ndarray, " k"]) -> MeanCriterion:
        surrogate = group.surrogate
        posterior, sds = _build_posterior(surrogate, rows)
        embedding = surrogate.embed_rows(rows)
        node_sensitivities = _compute_sensitivities(group, members, node_rows)
        node_sensitivities *= nodes.weights[:, None]
        covariances = np.zeros((len(rows), len(members)))
        for tile in np.array_split(np.arange(len(node_rows)), len(node_rows) // 512 + 1):
            block = surrogate.compute_covariance(embedding, surrogate.embed_rows(node_rows[tile]))
            block[candidates.indices[:, None] == nodes.indices[tile]] = 0
            covariances += block @ node_sensitivities[tile]
        covariances /= sds[:, None]
        own_sensitivities = _compute_sensitivities(group, members, rows)
        own_sensitivities *= (weights[candidates.indices] * sds)[:, None]
        # Each output counts by the relative reduction in its error.
        scales = np.sqrt(np.mean((covariances + own_sensitivities) ** 2, axis=0)) + 1e-300
        return MeanCriterion(posterior, covariances / scales, own_sensitivities / scales)

    criteria = []
    for group in model.groups:
        members = np.flatnonzero(
            [
                is_selected[output.column] and output.unexplained_fraction > _EXACT_FRACTION
                for output in group.outputs
            ]
        )
        if len(members):
            criteria.append(build_criterion(group, subsample_outputs(members)))
    return _pick_candidates(
        request, candidates, criteria or [_build_coverage_criterion(request, candidates)]
    )


def suggest_for_thresholds(
    request: Request,
    distributions: Iterable[Distribution],
    list_thresholds: Callable[[Distribution], Sequence[float]],
) -> Int[np.ndarray, " count"]:
    model = request.model
    weights = model.runs.remaining_weights
    # By surrogate: the uncertain weight that each draw represents, and that it has itself.
    importances: dict[int, Float[np.ndarray, "2 n"]] = {}
    surrogates = {}
    for distribution in distributions:
        nodes = distribution.nodes
        surrogates[id(distribution.surrogate)] = distribution.surrogate
        totals = importances.setdefault(
            id(distribution.surrogate), np.zeros((2, len(weights)), np.float32)
        )
        for threshold in list_thresholds(distribution):
            uncertainties = _compute_uncertainties(distribution, threshold)
            totals[:, nodes.indices] += uncertainties * np.array(
                [nodes.weights, nodes.draw_weights]
            )

    densities = sum((totals[0] for totals in importances.values()), np.zeros(len(weights)))
    if not densities.any():
        return _explore_tails(request)
    candidates = _sample_candidates(request, densities)
    rows = model.population.read_rows(candidates.indices)
    factors = candidates.weights / np.maximum(densities[candidates.indices], 1e-300)
    criteria = [
        ThresholdCriterion(
            posterior=_build_posterior(surrogates[key], rows)[0],
            importances=factors * totals[0, candidates.indices],
            own_importances=totals[1, candidates.indices],
        )
        for key, totals in importances.items()
    ]
    return _pick_candidates(request, candidates, criteria)


def _compute_uncertainties(
    distribution: Distribution, threshold: float
) -> Float[np.ndarray, " nodes"]:
    """How unsure each node's side of `threshold` is, scaled so that outputs are comparable."""
    nodes = distribution.nodes
    means = distribution.means
    if distribution.levels.is_beyond_bound(threshold) or not len(means):
        return np.zeros_like(means)
    # If no draw is predicted to reach the threshold, the most extreme draws are the ones to test.
    cut = np.clip(distribution.levels.find_cut(threshold), means.min(), means.max())
    scores = (cut - means) / distribution.sds
    probabilities = distribution.table.interpolate_tail(distribution.bins, scores).probabilities
    uncertainties = probabilities * (1 - probabilities)
    uncertainties += _EXPLORATION * compute_heavy_tail(abs(scores))
    # An output that is already resolved to a fraction of one draw gets few further runs.
    resolution = 0.1 * nodes.squared_weights.sum()
    return uncertainties / (nodes.weights @ uncertainties + resolution + 1e-300)


def _compute_sensitivities(
    group: OutputGroup, members: Int[np.ndarray, " k"], rows: Float[np.ndarray, "n d"]
) -> Float[np.ndarray, "n k"]:
    """The change in each output for a latent error of one sd at an amplitude of 1."""
    all_means = group.surrogate.predict_means(rows, members)
    columns = []
    for member, means in zip(members, all_means.T, strict=True):
        output = group.outputs[member]
        calibration = output.calibrate_errors()
        amplitudes = calibration.amplitudes[calibration.find_bins(means)]
        sds = amplitudes * np.median(output.left_out_sds)
        columns.append(
            amplitudes * compute_normal_moments(output.compute_values, means, sds).slopes
        )
    return np.stack(columns, axis=1)


def _explore_tails(request: Request) -> Int[np.ndarray, " count"]:
    """No run shows where the event is, so spread out, with more weight on outlying draws."""
    model = request.model
    nodes = select_nodes(model.runs.remaining_weights, 2**16)
    points = model.population.all_coordinates[0].transform_rows(
        model.population.read_rows(nodes.indices)
    )
    order = np.argsort(-np.linalg.norm(points, axis=1))
    densities = np.zeros_like(model.runs.remaining_weights)
    densities[nodes.indices[order]] = nodes.weights[order] / np.cumsum(nodes.weights[order])
    candidates = _sample_candidates(request, densities)
    return _pick_candidates(request, candidates, [_build_coverage_criterion(request, candidates)])


def _build_coverage_criterion(request: Request, candidates: Nodes) -> ThresholdCriterion:
    """For outputs that say nothing about the inputs: fill the gaps between the runs."""
    population = request.model.population
    run_rows = request.model.runs.rows
    coordinates = population.all_coordinates[0]
    kernel = make_isotropic_kernel(coordinates.transform_rows(run_rows).shape[1])
    surrogate = fit_surrogate(coordinates, kernel, run_rows, np.zeros((len(run_rows), 1)))[0]
    posterior, sds = _build_posterior(surrogate, population.read_rows(candidates.indices))
    importances = candidates.weights * sds**2
    return ThresholdCriterion(posterior, importances, importances)


def _build_posterior(
    surrogate: Surrogate, rows: Float[np.ndarray, "c d"]
) -> tuple[Posterior, Float[np.ndarray, " c"]]:
    """The posterior in units of each candidate's sd, and those sds."""
    embedding = surrogate.embed_rows(rows)
    sds = surrogate.compute_sds(embedding)
    covariance = surrogate.compute_covariance(embedding, embedding) / np.outer(sds, sds)
    return Posterior(covariance.clip(-1, 1), surrogate.kernel.noise_variance / sds**2), sds


def _sample_candidates(request: Request, densities: Float[np.ndarray, " n"]) -> Nodes:
    """The pending draws, which have no weight, and then draws in proportion to `densities`."""
    pending = _list_pending(request)
    densities = densities.copy()
    densities[request.excluded] = 0
    count = int(np.clip(4 * request.batch_size, *_CANDIDATE_LIMITS))
    sampled = sample_by_density(densities, densities, count, request.generator)
    zeros = np.zeros(len(pending))
    return Nodes(
        indices=np.concatenate([pending, sampled.indices]),
        weights=np.concatenate([zeros, sampled.weights]),
        draw_weights=np.concatenate([zeros, sampled.draw_weights]),
    )


def _list_pending(request: Request) -> Int[np.ndarray, " pending"]:
    pending = request.excluded[request.model.runs.remaining_weights[request.excluded] > 0]
    return pending if len(pending) <= _MAX_PENDING else pending[:0]


def _pick_candidates(
    request: Request, candidates: Nodes, criteria: Sequence[Criterion]
) -> Int[np.ndarray, " count"]:
    population = request.model.population
    # A repeat of a draw that was run, excluded or picked would give nothing new.
    used_rows = {row.tobytes() for row in request.model.runs.rows}
    used_rows |= {row.tobytes() for row in population.read_rows(request.excluded)}
    picks = []

    def add_pick(index: int) -> bool:
        row = population.read_rows(np.array([index])).tobytes()
        if is_new := row not in used_rows:
            used_rows.add(row)
            picks.append(index)
        return is_new

    for position in range(len(_list_pending(request))):
        for criterion in criteria:
            criterion.condition_on_pick(position)
    is_available = candidates.weights > 0
    while len(picks) < request.batch_size and is_available.any():
        gains = np.sum([criterion.compute_gains() for criterion in criteria], axis=0)
        for position in np.flatnonzero(is_available)[np.argsort(-gains[is_available])]:
            is_available[position] = False
            if add_pick(int(candidates.indices[position])):
                for criterion in criteria:
                    criterion.condition_on_pick(position)
                break

    if len(picks) < request.batch_size:
        weights = request.model.runs.remaining_weights
        remaining = np.flatnonzero(weights)
        # Sorting by these keys samples by weight, without replacement.
        keys = request.generator.exponential(size=len(remaining)) / weights[remaining]
        for index in remaining[np.argsort(keys)]:
            if add_pick(index) and len(picks) == request.batch_size:
                break
    if len(picks) < request.batch_size:
        raise ValueError(
            f"count={request.batch_size} exceeds the {len(picks)} distinct draws of positive "
            "weight that have not been run and are not in exclude."
        )
    return np.array(picks, int)
