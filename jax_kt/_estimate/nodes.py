"""Weighted subsets of the draws, on which a surrogate is evaluated in place of all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.ndimage import uniform_filter1d

_BLOCK_LENGTH = 8


class Nodes(NamedTuple):
    """A weighted subset.

    Attributes:
        weights: The weight that each node represents.
        draw_weights: The weight of the node's own draw.
    """

    indices: Int[np.ndarray, " m"]
    weights: Float[np.ndarray, " m"]
    draw_weights: Float[np.ndarray, " m"]

    @property
    def squared_weights(self) -> Float[np.ndarray, " m"]:
        """An estimate of the summed squared weights of the draws that each node represents."""
        return abs(self.weights) * self.draw_weights

    @property
    def difference_scales(self) -> Float[np.ndarray, " gaps"]:
        """They are 0 at a node that represents only its own draw."""
        return np.sqrt((self.weights**2 - self.squared_weights)[1:].clip(min=0) / 2)

    def take_subset(self, subset: "Nodes") -> "Nodes":
        """Compose with `subset`, whose indices count these nodes."""
        indices = subset.indices
        return Nodes(self.indices[indices], subset.weights, self.draw_weights[indices])

    def compute_sampling_variance(self, values: Float[np.ndarray, " m"]) -> float:
        """The variance of the weighted sum of `values`, about the sum over all draws.

        Neighbouring nodes come from neighbouring strata, so their differences estimate it. A step
        in `values` splits a block, so the weights of the whole block count.
        """
        excesses = uniform_filter1d(abs(self.weights**2 - self.squared_weights), _BLOCK_LENGTH)
        return float(excesses[1:].clip(min=0) @ np.diff(values) ** 2) / 2


def select_nodes(
    weights: Float[np.ndarray, " n"], count: int, scores: Sequence[Float[np.ndarray, " n"]] = ()
) -> Nodes:
    """At most `count` draws of positive weight, which represent all of them without bias.

    The draws are stratified by the first of `scores`, or else by index. Draws with extreme
    `scores` are sampled more densely, so that tail probabilities keep their relative precision.
    """
    if np.count_nonzero(weights) <= count:
        indices = np.flatnonzero(weights)
        return Nodes(indices, weights[indices], weights[indices])
    orders = [np.argsort(score) for score in scores]
    order = orders[0] if orders else np.arange(len(weights))
    sorted_weights = weights[order]
    densities = sorted_weights / weights.sum()
    if orders:
        densities += _compute_tail_densities(sorted_weights)
    for other_order in orders[1:]:
        other_densities = np.empty_like(weights)
        other_densities[other_order] = _compute_tail_densities(weights[other_order])
        densities += other_densities[order]
    subset = sample_by_density(sorted_weights, densities, count, np.random.default_rng(0))

    # Each block of neighbouring nodes gets exactly the weight of the draws that it spans.
    starts = np.arange(0, len(subset.indices), _BLOCK_LENGTH)
    draw_starts = np.r_[0, (subset.indices[starts[1:] - 1] + subset.indices[starts[1:]] + 1) // 2]
    factors = np.add.reduceat(sorted_weights, draw_starts) / np.add.reduceat(subset.weights, starts)
    node_weights = subset.weights * np.repeat(factors, _BLOCK_LENGTH)[: len(subset.indices)]
    return Nodes(order[subset.indices], node_weights, subset.draw_weights)


def sample_by_density(
    weights: Float[np.ndarray, " n"],
    densities: Float[np.ndarray, " n"],
    count: int,
    generator: np.random.Generator,
) -> Nodes:
    """About `count` distinct draws, with probabilities in proportion to `densities`.

    Each node's weight is its draw's, divided by its probability of inclusion.
    """
    if np.count_nonzero(densities) <= count:
        indices = np.flatnonzero(densities)
        return Nodes(indices, weights[indices], weights[indices])
    probabilities = np.minimum(densities * (count / densities.sum()), 1)
    # Draws that are included for certain leave some of `count` to the others.
    is_certain = probabilities == 1
    if (uncertain_total := np.sum(densities, where=~is_certain)) > 0:
        factor = (count - np.count_nonzero(is_certain)) / uncertain_total
        probabilities = np.where(is_certain, 1, np.minimum(densities * factor, 1))

    certain_indices = np.flatnonzero(probabilities == 1)
    totals = np.cumsum(np.where(probabilities == 1, 0, probabilities))
    # One random offset for each stratum: even spacing could follow interleaved chains.
    stratum_count = int(np.ceil(totals[-1]))
    positions = np.arange(stratum_count) + generator.random(stratum_count)
    sampled_indices = np.searchsorted(totals, positions[positions < totals[-1]], side="right")
    indices, copies = np.unique(np.r_[certain_indices, sampled_indices], return_counts=True)
    return Nodes(indices, copies * weights[indices] / probabilities[indices], weights[indices])


def _compute_tail_densities(sorted_weights: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Densities that sum to 1, and are uniform in the logit of the cumulative weight."""
    ranks = np.cumsum(sorted_weights)
    total = ranks[-1]
    ranks -= sorted_weights / 2
    # The floor keeps the most extreme draws, which are included anyway, from taking it all.
    densities = sorted_weights / (ranks * (total - ranks) + 1e-4 * total**2)
    return densities / densities.sum()
