"""Every random choice that the test makes outside the compression of its bins."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._backend.arrays import AnyArray
from .._backend.config import BackendConfig
from .bins import BinLayout
from .relabelling import SEGMENT_COUNT

# The default kernel is scaled to this many draws.
_PILOT_SIZE = 256


class RandomChoices(NamedTuple):
    x_indices: Int[AnyArray, "x_bins length"]
    """The draws in each bin of x, in random order within the bin."""
    y_indices: Int[AnyArray, "y_bins length"]
    pilot_indices: Int[AnyArray, " m"]
    """Indices into the draws of all bins together."""
    labels: Bool[AnyArray, "r bins"]
    """Which bins count as those of x in each relabelling. Row 0 has the true labels."""
    swaps: Bool[AnyArray, "r segments"]
    """Which segments of x and y are swapped in each relabelling. Row 0 has no swap."""


def sample_choices(
    backend: BackendConfig,
    *,
    key: PRNGKeyArray,
    draw_counts: tuple[int, int],
    layout: BinLayout,
    permutations: int,
    independent: bool,
) -> RandomChoices:
    def select_bin_indices(key: PRNGKeyArray, draw_count: int, bin_count: int) -> Array:
        if independent:
            # Shuffling makes the bins exchangeable even if the rows are sorted.
            indices = sample_permutation(key, draw_count, bin_count * layout.length)
            return indices.reshape(bin_count, layout.length)
        starts = jnp.asarray([index * draw_count // bin_count for index in range(bin_count)])
        offsets = sample_permutation(key, draw_count // bin_count, layout.length)
        return starts[:, None] + offsets[None]

    x_key, y_key, uniform_key = jax.random.split(key, 3)
    # Each call of the generator is compiled separately, so one call serves three uses.
    label_count = permutations * layout.bin_count
    swap_count = permutations * SEGMENT_COUNT
    label_uniforms, swap_uniforms, pilot_uniforms = jnp.split(
        jax.random.uniform(uniform_key, (label_count + swap_count + _PILOT_SIZE,), jnp.float32),
        [label_count, label_count + swap_count],
    )
    binned_count = layout.bin_count * layout.length
    return RandomChoices(
        x_indices=select_bin_indices(x_key, draw_counts[0], layout.x_count),
        y_indices=select_bin_indices(y_key, draw_counts[1], layout.y_count),
        pilot_indices=(pilot_uniforms * binned_count).astype(jnp.int32) % binned_count,
        labels=sample_labels(label_uniforms.reshape(-1, permutations), layout.x_count),
        swaps=jnp.pad(swap_uniforms.reshape(permutations, -1) < 0.5, [(1, 0), (0, 0)]),
    )


def sample_labels(
    uniforms: Float[Array, "bins permutations"], x_count: int
) -> Bool[Array, "permutations+1 bins"]:
    """The true labels, then uniformly random subsets of `x_count` bins, by selection sampling."""
    bin_count, permutations = uniforms.shape
    remaining_bin_counts = jnp.arange(bin_count, 0, -1, dtype=uniforms.dtype)

    def label_bin(missing_counts: Array, scaled_uniforms: Array) -> tuple[Array, Array]:
        is_selected = scaled_uniforms < missing_counts
        return missing_counts - is_selected.astype(uniforms.dtype), is_selected

    _, labels = lax.scan(
        label_bin,
        jnp.full(permutations, x_count, uniforms.dtype),
        uniforms * remaining_bin_counts[:, None],
    )
    return jnp.vstack([jnp.arange(bin_count) < x_count, labels.T])


def sample_permutation(key: PRNGKeyArray, count: int, length: int) -> Int[Array, " length"]:
    """The first `length` of `count` indices in random order, by the swap-or-not shuffle.

    `jax.random.permutation` sorts, which is slow on a CPU.
    """
    round_keys = jax.random.bits(key, (16 + 2 * count.bit_length(), 2), jnp.uint32)

    def run_round(indices: Array, round_key: Array) -> tuple[Array, None]:
        pivot = round_key[0] % count
        partners = jnp.where(indices <= pivot, pivot, pivot + count) - indices
        # Both members of a pair hash the same number, so they agree on whether to swap.
        hashes = (jnp.maximum(indices, partners) ^ round_key[1]) * jnp.uint32(0x9E3779B1)
        hashes = (hashes ^ (hashes >> 15)) * jnp.uint32(0x85EBCA77)
        return jnp.where(hashes >> 31, partners, indices), None

    indices, _ = lax.scan(run_round, jnp.arange(length, dtype=jnp.uint32), round_keys)
    return indices.astype(jnp.int32)
