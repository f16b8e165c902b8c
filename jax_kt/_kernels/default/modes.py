"""Find the separate modes of a pilot sample, as cells between hyperplanes in empty space."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ..._backend.arrays import AnyArray, find_top_indices, get_array_namespace, matmul
from ..._backend.floats import get_safe_denominator
from .marginals import sort_rows

# The most hyperplanes, and the most modes besides the largest, which also takes any others.
_PLANE_COUNT = 8
_MODE_COUNT = 15
# The most gaps that one direction may propose.
_GAPS_PER_DIRECTION = 8
# A gap must be wider than this fraction of the occupied width, about half a standard deviation,
_MIN_GAP_FRACTION = 1 / 8
# and wider than the ranges of this many draws on both sides, which a heavy tail's gaps are not.
_NEIGHBOUR_COUNT = 8
# Each search for oblique directions starts from this many principal axes and as many far draws.
_SEED_COUNT = 4
_SEARCH_STEP_COUNT = 5
# More steps would drift towards the single least noisy coordinate.
_FACTOR_STEP_COUNT = 2
_MIN_NOISE_VARIANCE = 1e-5
# Projections of draws that are clipped to this stay finite.
_CLIP_BOUND = 1e9


class ModePartition(NamedTuple):
    normals: Float[AnyArray, "planes d"]
    offsets: Float[AnyArray, " planes"]
    cell_codes: Float[AnyArray, " modes"]
    """For each mode but the largest, bit i says on which side of plane i it lies."""

    def compute_labels(self, values: Float[AnyArray, "d n"]) -> Float[AnyArray, " n"]:
        """0 in the largest mode, and 1 + the index into `cell_codes` in another."""
        codes = _compute_cell_codes(self.normals, self.offsets, values)
        labels = ((codes == code) * (index + 1.0) for index, code in enumerate(self.cell_codes))
        return sum(labels, start=0 * codes).astype(values.dtype)


def find_non_gaussian_directions(whitened: Float[AnyArray, "r m"]) -> Float[AnyArray, "k r"]:
    """Principal axes, and directions of extreme skewness and kurtosis, by FastICA's iteration.

    Unequal modes are skewed along the line that joins them, and equal ones have a low kurtosis.
    `whitened` holds principal components in ascending order of variance.
    """
    xp = get_array_namespace(whitened)
    rank, row_length = whitened.shape
    axes = xp.asarray(np.eye(rank, dtype=whitened.dtype)[-_SEED_COUNT:])
    far_indices = find_top_indices((whitened * whitened).sum(axis=0), _SEED_COUNT)
    seeds = xp.vstack([axes, whitened[:, far_indices].T])
    directions = xp.vstack([seeds, seeds])
    uses_kurtosis = (np.arange(len(directions)) >= len(seeds))[:, None]
    for _ in range(_SEARCH_STEP_COUNT):
        norms = xp.sqrt((directions * directions).sum(axis=1, keepdims=True))
        projections = matmul(directions / get_safe_denominator(norms), whitened)
        squares = projections * projections
        contrasts = xp.where(uses_kurtosis, (squares - 3) * projections, squares)
        directions = matmul(contrasts, whitened.T) / row_length
    return xp.vstack([axes, directions])


def find_factor_direction(
    standardised: Float[AnyArray, "d m"], initial_scores: Float[AnyArray, " m"]
) -> Float[AnyArray, " d"]:
    """The least noisy estimate of one factor that all coordinates share, by Bartlett's weights.

    Many modes on a line are such a factor. The leading principal axis blurs them, because
    standardising amplifies the coordinates that hold only noise.
    """
    xp = get_array_namespace(standardised)
    variances = (standardised * standardised).mean(axis=1)
    scores = initial_scores
    direction = variances
    for _ in range(_FACTOR_STEP_COUNT):
        scores = scores / get_safe_denominator(xp.sqrt((scores * scores).mean()))
        loadings = matmul(standardised, scores) / len(scores)
        direction = loadings / xp.maximum(variances - loadings**2, _MIN_NOISE_VARIANCE)
        scores = matmul(direction, standardised)
    return direction


def fit_mode_partition(
    values: Float[AnyArray, "d m"],
    directions: Float[AnyArray, "k d"],
    *,
    fallback_direction: Float[AnyArray, " d"],
    repeat_count: int,
) -> ModePartition:
    """Look for gaps along `directions`, or if those have none, along `fallback_direction`.

    Each draw appears `repeat_count` times in `values`.
    """
    xp = get_array_namespace(values, directions)
    directions = xp.vstack([directions, fallback_direction[None]])
    projections = _project_values(directions, values)
    strengths, offsets = _find_gaps(projections, _NEIGHBOUR_COUNT * repeat_count)
    strengths = xp.vstack([strengths[:-1], strengths[-1:] * (strengths[:-1].max() == 0)])
    sides = (projections[:, None] > offsets[:, :, None]).reshape(offsets.size, -1)
    strengths = strengths.ravel() * _find_distinct_splits(sides, strengths.ravel())

    selected = find_top_indices(strengths, _PLANE_COUNT)
    normals = directions[selected // _GAPS_PER_DIRECTION]
    offsets = xp.where(strengths[selected] > 0, offsets.ravel()[selected], xp.inf)
    codes = _compute_cell_codes(normals, offsets, values)
    all_codes = xp.arange(2**_PLANE_COUNT, dtype=codes.dtype)
    counts = (codes[None] == all_codes[:, None]).sum(axis=1)
    return ModePartition(normals, offsets, all_codes[find_top_indices(counts, _MODE_COUNT + 1)[1:]])


def _find_gaps(
    projections: Float[AnyArray, "k m"], neighbour_count: int
) -> tuple[Float[AnyArray, "k gaps"], Float[AnyArray, "k gaps"]]:
    """The relative widths of the widest gaps, 0 for those that separate nothing; their centres."""
    xp = get_array_namespace(projections)
    rows = sort_rows(projections)
    margin = min(neighbour_count, projections.shape[1] // 4)
    gaps = rows.gaps[:, margin:-margin]
    neighbour_ranges = rows.values[:, 2 * margin + 1 :] - rows.values[:, : -2 * margin - 1] - gaps
    occupied_width = rows.occupied_width[:, None]
    is_separating = (gaps > neighbour_ranges) & (gaps > _MIN_GAP_FRACTION * occupied_width)
    indices = find_top_indices(gaps * is_separating, _GAPS_PER_DIRECTION)
    widths = xp.take_along_axis(gaps * is_separating, indices, axis=1)
    lower_edges = xp.take_along_axis(rows.values, indices + margin, axis=1)
    return widths / get_safe_denominator(widths + occupied_width), lower_edges + widths / 2


def _find_distinct_splits(
    sides: Bool[AnyArray, "splits m"], strengths: Float[AnyArray, " splits"]
) -> Bool[AnyArray, " splits"]:
    """Many directions split the draws in the same way. Mark the strongest of each such set."""
    xp = get_array_namespace(sides)
    random_words = np.random.default_rng(0).integers(2**32, size=sides.shape[1], dtype=np.uint32)
    hashes = ((sides != sides[:, :1]) * random_words[None]).sum(axis=1, dtype=np.uint32)
    strongest = xp.where(hashes[:, None] == hashes[None], strengths[None], -1).argmax(axis=1)
    return strongest == xp.arange(len(sides))


def _project_values(
    directions: Float[AnyArray, "k d"], values: Float[AnyArray, "d n"]
) -> Float[AnyArray, "k n"]:
    return matmul(directions.astype(values.dtype), values.clip(-_CLIP_BOUND, _CLIP_BOUND))


def _compute_cell_codes(
    normals: Float[AnyArray, "planes d"],
    offsets: Float[AnyArray, " planes"],
    values: Float[AnyArray, "d n"],
) -> Float[AnyArray, " n"]:
    projections = _project_values(normals, values)
    bits = ((projections[i] > offsets[i]).astype(values.dtype) * 2**i for i in range(len(offsets)))
    return sum(bits, start=0 * values[0].clip(-1, 1))
