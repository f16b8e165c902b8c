"""Slow, literal float64 versions of the algorithms."""

import functools

import numpy as np
from scipy.optimize import nnls
from scipy.spatial.distance import cdist


def draw_normal(row_count, column_count, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, column_count))


def compute_gram(x, y, bandwidth):
    """The Gram matrix of the Gaussian kernel."""
    x = np.asarray(x, float).reshape(len(x), -1) / bandwidth
    y = np.asarray(y, float).reshape(len(y), -1) / bandwidth
    return np.exp(-0.5 * cdist(x, y, "sqeuclidean"))


def compute_mmd(x, y, bandwidth, x_weights=None, y_weights=None):
    """The MMD under the Gaussian kernel. Pass the longer sample as `x`."""
    x_points, x_weights = _scale_sample(x, x_weights, bandwidth)
    y_points, y_weights = _scale_sample(y, y_weights, bandwidth)
    squared_mmd = (
        _compute_self_term(x_points.tobytes(), x_weights.tobytes())
        - 2 * _compute_kernel_mean(x_points, x_weights, y_points, y_weights)
        + _compute_kernel_mean(y_points, y_weights, y_points, y_weights)
    )
    return np.sqrt(max(squared_mmd, 0))


def _scale_sample(points, weights, bandwidth):
    """The points of non-zero weight in units of `bandwidth`, and their normalised weights."""
    points = np.asarray(points, float).reshape(len(points), -1) / np.asarray(bandwidth, float)
    weights = np.ones(len(points)) if weights is None else np.asarray(weights, float)
    return points[weights != 0], weights[weights != 0] / weights.sum()


def _compute_kernel_mean(x, x_weights, y, y_weights):
    blocks = [slice(start, start + 64) for start in range(0, len(x), 64)]
    return sum(x_weights[block] @ compute_gram(x[block], y, 1) @ y_weights for block in blocks)


@functools.lru_cache(16)
def _compute_self_term(point_bytes, weight_bytes):
    """This takes quadratic time, and tests compare many coresets with one sample."""
    weights = np.frombuffer(weight_bytes)
    points = np.frombuffer(point_bytes).reshape(len(weights), -1)
    total = 0
    for start in range(0, len(points), 16):
        block = slice(start, start + 16)
        # An entry beyond the diagonal block also counts for its transpose.
        column_weights = np.r_[weights[block], 2 * weights[block.stop :]]
        total += weights[block] @ compute_gram(points[block], points[start:], 1) @ column_weights
    return total


def compute_stein_gram(x, scores, bandwidth):
    """The Stein kernel of the inverse multiquadric."""
    differences = (x[:, None] - x[None]) / bandwidth**2
    base = (1 + np.sum(differences**2 * bandwidth**2, axis=2)) ** -0.5
    drift = np.sum(differences * (scores[:, None] - scores[None]), axis=2)
    trace = np.sum(np.ones(x.shape[1]) / bandwidth**2)
    return (
        base * (scores @ scores.T)
        + base**3 * (drift + trace)
        - 3 * base**5 * np.sum(differences**2, axis=2)
    )


def solve_simplex_weights(gram, target):
    """Minimise w @ gram @ w - 2 * w @ target over the simplex."""
    factor = np.linalg.cholesky(gram + 1e-11 * np.eye(len(gram)))
    sum_penalty = 1e3
    matrix = np.vstack([factor.T, np.full(len(gram), sum_penalty)])
    right_side = np.r_[np.linalg.solve(factor, target), sum_penalty]
    weights = nnls(matrix, right_side, maxiter=10**5)[0]
    return weights / weights.sum()


def compute_random_mmd(x, size, bandwidth):
    """The root-mean-square MMD of `size` draws taken without replacement."""
    row_count = len(x)
    mean = compute_gram(x[:: max(row_count // 500, 1)], x, bandwidth).mean()
    return np.sqrt((1 - mean) / size * (row_count - size) / (row_count - 1))


def halve_members(gram, members, uniforms, delta):
    """Kernel halving of the indices `members`, where `delta` is that of one pair."""
    kept = []
    rejected = []
    sigma_squared = 0.0
    for first, second, uniform in zip(members[0::2], members[1::2], uniforms, strict=True):
        f = gram[first] - gram[second]
        b_squared = f[first] - f[second]
        probability = 0.5
        if b_squared > 0:
            a = max(np.sqrt(b_squared * sigma_squared * 2 * np.log(2 / delta)), b_squared)
            probability = (1 - (f[rejected].sum() - f[kept].sum()) / a) / 2
            sigma_squared += b_squared * max(0, 1 + (b_squared - 2 * a) * sigma_squared / a**2)
        is_swapped = uniform < probability
        kept.append(second if is_swapped else first)
        rejected.append(first if is_swapped else second)
    return kept, rejected


def run_kt_split(gram, uniforms, delta):
    """KT-split, with one row of `uniforms` for each level."""
    candidates = [list(range(len(gram)))]
    for level, row in enumerate(uniforms):
        blocks = zip(candidates, np.split(row, len(candidates)), strict=True)
        pair_delta = delta / len(gram) * 2**level / len(uniforms)
        candidates = [
            half
            for members, block_uniforms in blocks
            for half in halve_members(gram, members, block_uniforms, pair_delta)
        ]
    return np.array(candidates)


def run_kt_swap(gram, candidates, unique=True):
    size = len(candidates[0])
    embedding = gram.mean(axis=1)

    def compute_loss(coreset):
        return gram[np.ix_(coreset, coreset)].mean() - 2 * embedding[coreset].mean()

    standard_indices = np.arange(1, size + 1) * len(gram) // size - 1
    coreset = list(min([standard_indices, *candidates], key=compute_loss))
    for slot in range(size):
        others = coreset[:slot] + coreset[slot + 1 :]
        costs = np.diag(gram) + 2 * gram[others].sum(axis=0) - 2 * size * embedding
        if unique:
            costs[others] = np.inf
        coreset[slot] = int(costs.argmin())
    return np.sort(coreset)


def run_herding(gram, size, unique=True, target=None):
    """Each new point minimises the MMD of the coreset so far."""
    target = gram.mean(axis=1) if target is None else target
    selected = []
    for selected_count in range(1, size + 1):
        costs = np.diag(gram) + 2 * gram[selected].sum(axis=0) - 2 * selected_count * target
        if unique:
            costs[selected] = np.inf
        selected.append(int(costs.argmin()))
    return np.sort(selected)


def run_balancing_walk(gram, thresholds, uniforms):
    etas = np.zeros(len(gram))
    for index, (a, uniform) in enumerate(zip(thresholds, uniforms, strict=True)):
        alpha = etas @ gram[index]
        if abs(alpha) > a:
            etas[index] = -alpha / a
        else:
            etas[index] = 1 if 1 - uniform <= (1 - alpha / a) / 2 else -1
    return etas
