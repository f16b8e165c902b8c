"""Kernel halving (Dwivedi and Mackey, arXiv 2105.05842): keep one point of each pair.

For the pair (x, x'), f = k(x, .) - k(x', .) and b = |f|. The function psi is the kept measure less
the input so far. Each decision is biased, by <psi, f> over a threshold a, towards reducing psi.
The point that is kept takes the weight of both. Equal weights give the published algorithm.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from .._backend.floats import get_safe_denominator, is_positive


class Pairs(NamedTuple):
    gram: Float[Array, "p p"]
    """<f_i, f_j>."""
    first_weights: Float[Array, " p"]
    second_weights: Float[Array, " p"]

    @property
    def mean_weights(self) -> Float[Array, " p"]:
        return (self.first_weights + self.second_weights) / 2

    @property
    def fair_probabilities(self) -> Float[Array, " p"]:
        """The probability of keeping x' that leaves the mean of psi unchanged."""
        return self.second_weights / get_safe_denominator(2 * self.mean_weights)

    @property
    def max_biases(self) -> Float[Array, " p"]:
        return jnp.minimum(self.fair_probabilities, 1 - self.fair_probabilities)

    @property
    def squared_norms(self) -> Float[Array, " p"]:
        """b^2, scaled by the weights; 0 where one point has none, and so nothing is decided."""
        squared_norms = self.mean_weights**2 * jnp.maximum(jnp.diagonal(self.gram), 0)
        return jnp.where(self.max_biases > 0, squared_norms, 0)


def halve_pairs(
    pairs: Pairs,
    *,
    thresholds: Float[Array, " p"],
    uniforms: Float[Array, " p"],
    psi_products: Float[Array, " p"] | float = 0.0,
    unroll: int = 1,
) -> Bool[Array, " p"]:
    """Whether to keep x' rather than x. `psi_products` is <psi, f> before the first pair.

    x' is kept with probability fair + max_bias * clip(mean_weight <psi, f> / a, -1, 1). That is
    the same as keeping it when <psi, f> exceeds a cutoff, which the uniform sets in advance.
    """
    excess = uniforms - pairs.fair_probabilities
    cutoffs = jnp.where(
        (jnp.abs(excess) < pairs.max_biases) & is_positive(thresholds),
        excess * thresholds / get_safe_denominator(pairs.max_biases * pairs.mean_weights),
        jnp.where(excess < 0, -jnp.inf, jnp.inf),
    )
    # A decision changes only the later margins, so the final margins hold every decision.
    later_products = jnp.triu(pairs.gram, 1)

    def decide_pair(margins: Array, index: Array) -> tuple[Array, None]:
        keep_second = margins[index] > 0
        step = jnp.where(keep_second, -pairs.first_weights[index], pairs.second_weights[index])
        return margins + step * later_products[index], None

    indices = jnp.arange(len(uniforms), dtype=jnp.uint32)
    margins, _ = lax.scan(decide_pair, psi_products - cutoffs, indices, unroll=unroll)
    return margins > 0


def compute_pair_gram(gram: Float[Array, "m m"]) -> Float[Array, "p p"]:
    """<f_i, f_j>, from the Gram matrix of all the first points followed by all the second."""
    p = len(gram) // 2
    return (gram[:p, :p] - gram[p:, :p]) - (gram[:p, p:] - gram[p:, p:])


def compute_recursive_thresholds(
    pairs: Pairs, *, sigma_squared: Float[Array, ""], delta: ArrayLike, unroll: int = 1
) -> tuple[Float[Array, ""], Float[Array, " p"]]:
    """The original thresholds, and the sub-Gaussian variance of psi after these pairs.

    `delta` is the failure probability of one pair.
    """
    log_factor = 2 * jnp.log(2 / jnp.asarray(delta, pairs.gram.dtype))

    def add_pair(sigma_squared: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        b_squared, max_bias = pair
        b = jnp.sqrt(b_squared)
        threshold = b * jnp.maximum(jnp.sqrt(sigma_squared * log_factor), b)
        ratio = 2 * max_bias * b_squared / get_safe_denominator(threshold)
        growth = jnp.maximum(0, b_squared + (ratio - 2) * ratio * sigma_squared)
        return sigma_squared + growth, threshold

    return lax.scan(add_pair, sigma_squared, (pairs.squared_norms, pairs.max_biases), unroll=unroll)


def compute_running_max_thresholds(pairs: Pairs, *, delta: float) -> Float[Array, " p"]:
    """The thresholds of Low-Rank Thinning (arXiv 2502.12063), which need no recursion."""
    norms = jnp.sqrt(pairs.squared_norms)
    running_max = jnp.where(jnp.tri(len(norms), dtype=bool), norms[None], 0).max(axis=1)
    return norms * running_max * (0.5 + math.log(2 / delta))
