"""The default kernel: its features, its tiles and its explicit features."""

import operator
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from ..._backend.arrays import AnyArray, ceil_div, get_array_namespace, matmul, move_to_host
from ..._backend.floats import exp, get_safe_denominator
from ..._validation import DeferredChecks, is_traced
from ..base import AbstractTiledKernel, Exactness, ExplicitFeatures, Kernel, convert_to_parameter
from ..pairwise import FUSED_COORDINATE_COUNT, compute_dot_products, sum_coordinates
from ..radial import Gaussian, ScaledGaussian
from .marginals import GAP_RATIO_THRESHOLD, PiecewiseLinear
from .modes import ModePartition
from .whitening import Whitening

# In standard deviations. Beyond this, a draw's pull on the moments levels off.
_SOFT_CLIP_BOUND = 16
# The Gaussian term is exp(-FALLOFF |w - w'|^2 / rank).
FALLOFF = 0.6
# `reweight` widens the Gaussian term to this falloff, and multiplies the terms' weights by up to
# these factors. Larger ones cost accuracy in the quantiles.
_QUADRATURE_FALLOFF = 0.3
_MAX_LINEAR_FACTOR = 30
_MAX_SMOOTH_FACTOR = 8
# A polynomial term gains weight only if the coreset has more points than this for each feature.
_POINTS_PER_FEATURE = 2
# The Gaussian term's factor is this divided by the coreset's size, within these bounds.
_GAUSSIAN_FACTOR_SIZE = 500
_GAUSSIAN_FACTOR_RANGE = (3, 10)
# Explicit features resolve each normal score to one bin. The scores share as many bins as this
# number of evaluations allows, within these bounds.
_BIN_EVALUATION_BUDGET = 2**23
_MIN_BIN_COUNT = 256
_MAX_BIN_COUNT = 2048


class Standardisation(NamedTuple):
    """From x to z: each coordinate with its empty gaps closed, at mean 0 and variance 1."""

    inner_map: PiecewiseLinear
    outer_slope: Float[AnyArray, " d"]
    """The slope beyond the first and the last knot."""
    start: Float[AnyArray, " d"]
    """z at the first knot."""

    def standardise_values(self, x: Float[AnyArray, "d n"]) -> Float[AnyArray, "d n"]:
        xp = get_array_namespace(x, self.start)
        lowest = self.inner_map.knots[0, :, None].astype(x.dtype)
        highest = self.inner_map.knots[-1, :, None].astype(x.dtype)
        excess = x - xp.clip(x, lowest, highest)
        # Outliers beyond empty space count as the extreme draw, or the coreset would be stretched
        # to make up for their squares.
        cutoff = 2 * GAP_RATIO_THRESHOLD * get_safe_denominator(highest - lowest)
        attenuation = 1 + xp.square(xp.square(xp.minimum(abs(excess) / cutoff, 1e6)))
        outer = excess * self.outer_slope[:, None].astype(x.dtype) / attenuation
        return outer + self.inner_map.evaluate_at(x) + self.start[:, None].astype(x.dtype)


class TermWeights(NamedTuple):
    """The weight of each term of `DefaultKernel`."""

    linear: Float[Any, ""]
    quadratic: Float[Any, ""]
    radial: Float[Any, ""]
    gaussian: Float[Any, ""]
    ranks: Float[Any, ""]
    modes: Float[Any, ""]


class Features(NamedTuple):
    """Views of a feature matrix, along its axis of features."""

    whitened: Array
    standardised: Array
    normal_scores: Array
    exponent: Array
    """The point's own part of the Gaussian term's exponent."""
    radius: Array
    """|w|^2, standardised."""
    mode: Array


class Coefficients(NamedTuple):
    """One number for each explicit feature."""

    linear: Float[Array, " k"]
    quadratic: Float[Array, "d+1 d+1"]
    radial: Float[Array, ""]
    ranks: Float[Array, "scores bins"]
    modes: Float[Array, " modes"]


class DefaultKernel(AbstractTiledKernel, ExplicitFeatures):
    """A sum of terms for what users compute: means, variances, quantiles and predictions.

    With z the standardised draw, w the whitened one, and t the normal scores of the coordinates
    and of |w|^2 and |z|^2, they are w . w', (1 + z . z')^2, |w|^2 |w'|^2, a Gaussian on w, the
    sum of min(t, t'), and whether both points lie in the same minor mode.
    """

    gaussian: ScaledGaussian
    """Its bandwidths are the units of x. Stein and fitted kernels start from it."""
    origin: Float[Array, "3 d"]
    """The sum of the rows, as an offset can need more digits than one float has."""
    standardisation: Standardisation
    whitening: Whitening
    ranked_coordinates: Int[Array, " ranked"]
    coordinate_scores: PiecewiseLinear
    """From x to t, for the `ranked_coordinates`."""
    radius_scores: PiecewiseLinear
    """From |w|^2 and |z|^2 to t."""
    modes: ModePartition
    rank: Float[Array, ""]
    """The mean of |w|^2."""
    falloff: Float[Array, ""]
    """The Gaussian term is exp(-falloff |w - w'|^2)."""
    weights: TermWeights

    @property
    def bandwidth(self) -> Float[Array, " d"]:
        return self.gaussian.bandwidth

    def __call__(self, x: Any, y: Any) -> Float[Array, ""]:
        # NumPy points keep their own precision until the origin has been subtracted.
        x, y = (z if isinstance(z, np.ndarray) else jnp.asarray(z) for z in (x, y))
        rows = self.compute_features(x.reshape(1, -1))
        columns = self.compute_features(y.reshape(1, -1)).T
        return self.compute_tile(rows, columns, exact=True)[0, 0]

    def scale_terms(self, factors: dict[str, Any]) -> "DefaultKernel":
        """The kernel with some fields of `weights`, by name, multiplied by these `factors`."""
        weights = move_to_host(self.weights)
        scaled = {name: getattr(weights, name) * factor for name, factor in factors.items()}
        weights = jax.tree.map(jnp.asarray, weights._replace(**scaled))
        return eqx.tree_at(lambda kernel: kernel.weights, self, weights)

    def build_quadrature_kernel(self, size: int) -> "DefaultKernel":
        """The kernel with heavier smooth terms, as far as `size` points can match those.

        The swaps of `thin` match the moments more closely than the least MMD would, so optimal
        weights for the kernel itself make them worse. The rank term keeps its weight, which
        protects the quantiles.
        """
        rank, falloff = move_to_host((self.rank, self.falloff))
        xp = get_array_namespace(rank)
        # The kernel of a coreset that was already reweighted must not be scaled again.
        is_scaled = falloff * rank < (FALLOFF + _QUADRATURE_FALLOFF) / 2
        factors = {
            name: xp.where(is_scaled, 1, factor).astype(rank.dtype)
            for name, factor in _compute_quadrature_factors(len(self.bandwidth), size).items()
        }
        return replace(self.scale_terms(factors), falloff=jnp.asarray(_QUADRATURE_FALLOFF / rank))

    def check_parameters(self, dimension: int) -> DeferredChecks:
        if dimension != len(self.bandwidth):
            raise ValueError(
                f"kernel is for {len(self.bandwidth)} coordinates, but the sample has {dimension}."
            )
        return self.gaussian.check_parameters(dimension)

    def compute_features(self, points: Shaped[Any, "n d"]) -> Float[Array, "n features"]:
        """The fields of `Features` side by side, so that selecting points is one gather."""
        xp = get_array_namespace(points, self.origin)
        x = self.gaussian.scale_points(xp.asarray(self._subtract_origin(points))).T
        x = np.ascontiguousarray(x) if xp is np else x
        standardised = self.standardisation.standardise_values(x)
        whitened = apply_soft_clip(self.whitening.whiten_values(standardised))
        standardised = apply_soft_clip(standardised)
        radii = compute_radii(whitened, standardised)
        ranked = x if len(self.ranked_coordinates) == len(x) else x[self.ranked_coordinates]
        rank = self.rank.astype(x.dtype)
        parts = [
            whitened,
            standardised,
            self.coordinate_scores.evaluate_at(ranked),
            self.radius_scores.evaluate_at(radii),
            self.falloff.astype(x.dtype) * radii[:1],
            (radii[:1] - rank) / xp.sqrt(2 * rank),
            self.modes.compute_labels(x)[None],
        ]
        return xp.concatenate(parts).T

    def split_features(self, matrix: Any, axis: int) -> Features:
        score_count = len(self.ranked_coordinates) + 2
        widths = self.whitening.output_dimension, len(self.bandwidth), score_count, 1, 1, 1
        xp = get_array_namespace(matrix)
        return Features(*xp.split(matrix, np.cumsum(widths[:-1]).tolist(), axis))

    def compute_tile(self, rows: Array, columns: Array, exact: Exactness) -> Float[Array, "r c"]:
        left = self.split_features(rows, axis=1)
        right = self.split_features(columns, axis=0)
        # Unlike `minimum`, this need not pass NaN on, and so is one instruction.
        score_minima = sum_coordinates(
            lambda a, b: jnp.where(a < b, a, b), left.normal_scores, right.normal_scores, exact
        )
        products = Features(
            whitened=compute_dot_products(left.whitened, right.whitened),
            standardised=compute_dot_products(left.standardised, right.standardised),
            normal_scores=score_minima,
            exponent=left.exponent + right.exponent,
            radius=left.radius * right.radius,
            mode=(left.mode == right.mode) & (left.mode > 0),
        )
        return self._sum_terms(products)

    def compute_diagonal(self, rows: Array) -> Float[Array, " n"]:
        features = self.split_features(rows, axis=1)
        products = Features(
            whitened=jnp.square(features.whitened).sum(axis=1),
            standardised=jnp.square(features.standardised).sum(axis=1),
            normal_scores=features.normal_scores.sum(axis=1),
            exponent=2 * features.exponent[:, 0],
            radius=jnp.square(features.radius[:, 0]),
            mode=features.mode[:, 0] > 0,
        )
        return self._sum_terms(products)

    def compute_pair_values(self, first: AnyArray, second: AnyArray) -> Float[Any, " n"]:
        xp = get_array_namespace(first, second)
        left = self.split_features(first, axis=1)
        right = self.split_features(second, axis=1)
        products = Features(
            whitened=(left.whitened * right.whitened).sum(axis=1),
            standardised=(left.standardised * right.standardised).sum(axis=1),
            normal_scores=xp.minimum(left.normal_scores, right.normal_scores).sum(axis=1),
            exponent=(left.exponent + right.exponent)[:, 0],
            radius=(left.radius * right.radius)[:, 0],
            mode=((left.mode == right.mode) & (left.mode > 0))[:, 0],
        )
        return self._sum_terms(products)

    def _sum_terms(self, products: Features) -> Array:
        """The kernel, from what each field of `Features` gives for a pair of points."""
        xp = get_array_namespace(products.whitened, self.falloff)
        dtype = products.whitened.dtype
        weights = TermWeights(*(weight.astype(dtype) for weight in self.weights))
        gaussian = exp(2 * self.falloff.astype(dtype) * products.whitened - products.exponent)
        return (
            weights.linear * products.whitened
            + weights.quadratic * xp.square(1 + products.standardised)
            + weights.radial * products.radius
            + weights.gaussian * gaussian
            + weights.ranks * products.normal_scores
            + xp.where(products.mode, weights.modes, 0)
        )

    @property
    def is_differentiable(self) -> bool:
        return False

    @property
    def is_translatable(self) -> bool:
        return True

    @property
    def loops_over_coordinates(self) -> bool:
        return True

    @property
    def has_costly_features(self) -> bool:
        return True

    @property
    def supports_numpy(self) -> bool:
        return True

    def has_fused_tile(self, dimension: int) -> bool:
        return dimension <= FUSED_COORDINATE_COUNT

    @property
    def fitted_gaussian(self) -> ScaledGaussian:
        return self.gaussian

    def get_linear_features(self, rows: Array) -> Float[Array, "n k"]:
        scale = get_array_namespace(rows).sqrt(self.weights.linear).astype(rows.dtype)
        return scale * self.split_features(rows, axis=1).whitened

    @property
    def explicit_features(self) -> ExplicitFeatures:
        """They span the polynomial terms, the modes, and the normal scores to within a bin."""
        return self

    def make_zero_coefficients(self, dtype: jnp.dtype, point_count: int) -> Coefficients:
        score_count = len(self.ranked_coordinates) + 2
        total_bin_count = np.clip(
            _BIN_EVALUATION_BUDGET // point_count, _MIN_BIN_COUNT, _MAX_BIN_COUNT
        )
        # Multiples of eight fill a CPU's vectors.
        bin_count = 8 * ceil_div(int(total_bin_count), 8 * score_count)
        return Coefficients(
            linear=jnp.zeros(self.whitening.output_dimension, dtype),
            quadratic=jnp.zeros((self._quadratic_dimension + 1,) * 2, dtype),
            radial=jnp.zeros((), dtype),
            ranks=jnp.zeros((score_count, bin_count), dtype),
            modes=jnp.zeros(len(self.modes.cell_codes), dtype),
        )

    def combine_features(self, rows: Array, coefficients: Coefficients) -> Float[Array, " n"]:
        features = self.split_features(rows, axis=1)
        scales = TermWeights(*(jnp.sqrt(weight).astype(rows.dtype) for weight in self.weights))
        affine = jnp.hstack(
            [jnp.ones_like(features.radius), features.standardised[:, : self._quadratic_dimension]]
        )
        labels = jnp.arange(1, len(coefficients.modes) + 1, dtype=rows.dtype)
        indicators = (features.mode == labels[None]).astype(rows.dtype)
        ramps = self._compute_ramps(features.normal_scores, bin_count=coefficients.ranks.shape[1])
        return (
            matmul(features.whitened, scales.linear * coefficients.linear)
            + (matmul(affine, scales.quadratic * coefficients.quadratic) * affine).sum(axis=1)
            + scales.radial * coefficients.radial * features.radius[:, 0]
            + matmul(ramps, scales.ranks * coefficients.ranks.ravel())
            + matmul(indicators, scales.modes * coefficients.modes)
        )

    def get_smooth_term(self, rows: Array) -> tuple[Kernel, Float[Array, "n k"]]:
        kernel = Gaussian(lax.rsqrt(2 * self.falloff)) * self.weights.gaussian
        return kernel, self.split_features(rows, axis=1).whitened

    @property
    def _quadratic_dimension(self) -> int:
        """Products of all pairs of many coordinates would cost more than the rest of thinning."""
        return len(self.bandwidth) if self.whitening.remainder is None else 0

    def _compute_ramps(self, scores: Float[Array, "n k"], bin_count: int) -> Float[Array, "n bins"]:
        """Orthonormal functions under min(t, t'), each of which rises across one bin."""
        ranges = jnp.concatenate([self.coordinate_scores.max_values, self.radius_scores.max_values])
        widths = get_safe_denominator(ranges / bin_count).astype(scores.dtype)[None, :, None]
        edges = jnp.arange(bin_count, dtype=scores.dtype)[None, None]
        rises = scores[:, :, None] * (1 / widths) - edges
        # Unlike `clip`, this need not pass NaN on.
        ramps = jnp.where(rises < 0, 0, jnp.where(rises < 1, rises, 1)) * jnp.sqrt(widths)
        return ramps.reshape(len(scores), -1)

    def translate_origin(self, offset: Shaped[Any, " d"]) -> "DefaultKernel":
        if is_traced(self.origin) or isinstance(offset, jax.Array):
            origin = self.origin.at[0].add(jnp.asarray(offset).astype(self.origin.dtype))
            return eqx.tree_at(lambda kernel: kernel.origin, self, origin)
        old_parts = np.asarray(self.origin).astype(np.longdouble)
        remainder = old_parts[0] + offset.astype(np.longdouble) + old_parts[1] + old_parts[2]
        largest = np.finfo(self.origin.dtype).max
        parts = []
        for _ in range(3):
            parts.append(remainder.clip(-largest, largest).astype(self.origin.dtype))
            remainder = remainder - parts[-1]
        origin = convert_to_parameter(np.stack(parts))
        return eqx.tree_at(lambda kernel: kernel.origin, self, origin)

    def _subtract_origin(self, points: Shaped[Any, "n d"]) -> Float[Any, "n d"]:
        if isinstance(points, np.ndarray) and not is_traced(self.origin):
            origin = np.asarray(self.origin).astype(np.longdouble).sum(axis=0)
            dtype = points.dtype if points.dtype == np.float32 else self.origin.dtype
            return (points - origin if origin.any() else points).astype(dtype)
        points = points.astype(jnp.result_type(1.0 * points))
        return reduce(operator.sub, self.origin.astype(points.dtype)[:, None], points)


def _compute_quadrature_factors(dimension: int, size: int) -> dict[str, float]:
    """The factor for each term's weight in `DefaultKernel.build_quadrature_kernel`."""
    matchable_count = size / _POINTS_PER_FEATURE
    quadratic_feature_count = dimension * (dimension + 3) / 2
    return {
        "linear": np.clip(matchable_count / dimension, 1, _MAX_LINEAR_FACTOR),
        "quadratic": np.clip(matchable_count / quadratic_feature_count, 1, _MAX_SMOOTH_FACTOR),
        "radial": _MAX_SMOOTH_FACTOR,
        # A small coreset lacks the tails, so matching its variances distorts the bulk.
        "gaussian": np.clip(_GAUSSIAN_FACTOR_SIZE / size, *_GAUSSIAN_FACTOR_RANGE),
        # On a line, equal weights match the quantiles to within one point, which any change spoils.
        "ranks": _MAX_SMOOTH_FACTOR if dimension == 1 else 1,
    }


def apply_soft_clip(values: Float[AnyArray, "..."], bound: float = _SOFT_CLIP_BOUND) -> Any:
    """About the identity near 0, and never beyond `bound`."""
    xp = get_array_namespace(values)
    values = values.clip(-1e6, 1e6)
    return values / xp.sqrt(xp.sqrt(1 + xp.square(xp.square(values / bound))))


def compute_radii(
    whitened: Float[AnyArray, "k n"], standardised: Float[AnyArray, "d n"]
) -> Float[AnyArray, "2 n"]:
    """|w|^2 and |z|^2."""
    xp = get_array_namespace(whitened)

    def sum_squares(rows: Any) -> Any:
        # XLA fuses a short sum of rows with its neighbours, but not a reduction.
        if len(rows) <= FUSED_COORDINATE_COUNT:
            return reduce(operator.add, rows * rows)
        return (rows * rows).sum(axis=0)

    return xp.stack([sum_squares(whitened), sum_squares(standardised)])
