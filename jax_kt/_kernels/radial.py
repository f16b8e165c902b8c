"""Kernels of the distance between two points."""

import abc
import math

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped

from .._backend.floats import compute_safe_sqrt, exp, expm1
from .._validation import check_number
from .bandwidth import Bandwidth, HasBandwidth
from .base import AbstractTiledKernel, Exactness, Kernel
from .matern import compute_matern
from .pairwise import FUSED_COORDINATE_COUNT, append_norms, compute_squared_distances

# A single point may round this many times worse than the average point.
_TAIL_ALLOWANCE = 1024
# Up to this dimension, close pairs of points are common.
_MAX_LOW_DIMENSION = 4


class Radial(HasBandwidth):
    """A function of |(x - y) / bandwidth|, with fast tiles. Subclasses need only `profile`."""

    formula = "profile"

    @abc.abstractmethod
    def profile(self, squared_distance: Float[Array, "..."]) -> Float[Array, "..."]:
        """The kernel's value at a squared distance, measured in bandwidths."""

    @property
    def smooth(self) -> bool:
        """Whether `profile` has a finite slope at 0. If not, its argument is clipped at 0."""
        return False

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        return self.profile(jnp.sum(jnp.square(self.scale_difference(x, y))))

    def compute_features(self, points: Shaped[Array, "n d"]) -> Float[Array, "n d+2"]:
        return append_norms(self.scale_points(points))

    def compute_tile(self, rows: Array, columns: Array, exact: Exactness) -> Array:
        return self.profile(self.compute_squared_distances(rows, columns, exact))

    def compute_squared_distances(self, rows: Array, columns: Array, exact: Exactness) -> Array:
        squared = compute_squared_distances(rows, columns, exact, has_cusp=not self.smooth)
        return squared if self.smooth else jnp.where(squared > 0, squared, 0)

    def compute_diagonal(self, rows: Array) -> Float[Array, " n"]:
        return self.profile(jnp.zeros(len(rows), rows.dtype))

    def has_fused_tile(self, dimension: int) -> bool:
        return dimension <= 2 * FUSED_COORDINATE_COUNT

    def estimate_tile_error(self, rows: Array) -> Float[Array, ""]:
        norms = rows[:, -2]
        typical_norm = jnp.maximum(norms.mean(), norms.max() / _TAIL_ALLOWANCE)
        error = typical_norm * jnp.finfo(rows.dtype).eps
        # A cusp magnifies the error between close points.
        return error if self.smooth or rows.shape[1] - 2 > _MAX_LOW_DIMENSION else jnp.sqrt(error)

    def get_smooth_scale(self, dimension: int) -> Float[Array, "*d"] | None:
        return self.bandwidth / dimension**0.5 if self.smooth else None


class Gaussian(Radial):
    """exp(-r^2 / 2), where r = |(x - y) / bandwidth|."""

    def profile(self, squared_distance: Float[Array, "..."]) -> Float[Array, "..."]:
        return exp(-0.5 * squared_distance)

    @property
    def smooth(self) -> bool:
        return True

    def _build_power(self, alpha: float, dimension: int) -> Kernel:
        return Gaussian(self.bandwidth * alpha**0.5)

    def subtract_constant(self) -> AbstractTiledKernel:
        # A user's subclass may have another formula.
        if type(self).profile is not Gaussian.profile:
            return self
        # An irrational scale takes integer data off the grid, where squares round one way.
        return _GaussianLessOne(self.bandwidth * 2**0.5)


class _GaussianLessOne(Gaussian):
    def profile(self, squared_distance: Float[Array, "..."]) -> Float[Array, "..."]:
        return expm1(-squared_distance)


class ScaledGaussian(Gaussian):
    """A Gaussian kernel whose bandwidths are those of a sample."""

    moving: Bool[Array, " d"] | None
    """With scores, which coordinates vary anywhere in the sample."""
    metadata_fields = ("names", "moving")

    def __init__(self, bandwidth: Bandwidth, moving: Bool[Array, " d"] | None = None):
        HasBandwidth.__init__(self, bandwidth)
        self.moving = moving

    @property
    def fitted_gaussian(self) -> "ScaledGaussian":
        return self


class Matern(Radial):
    """r^s K_s(r), scaled to 1 at r = |(x - y) / bandwidth| = 0, for any smoothness s > 0."""

    smoothness: float = eqx.field(static=True)

    def __init__(self, smoothness: float, bandwidth: Bandwidth = 1.0):
        self.smoothness = check_number(smoothness, "smoothness", 0, 1000)
        HasBandwidth.__init__(self, bandwidth)

    def profile(self, squared_distance: Float[Array, "..."]) -> Float[Array, "..."]:
        return compute_matern(self.smoothness, squared_distance)

    @property
    def smooth(self) -> bool:
        return self.smoothness > 1

    @property
    def is_differentiable(self) -> bool:
        return self.smooth

    def _build_power(self, alpha: float, dimension: int) -> Kernel:
        smoothness = round(alpha * self.smoothness - (1 - alpha) * dimension / 2, 12)
        if smoothness <= 0:
            min_alpha = dimension / (dimension + 2 * self.smoothness)
            raise self._make_power_error(alpha, dimension, f"{min_alpha:.4g} < alpha <= 1")
        return Matern(smoothness, self.bandwidth)


class Laplace(Matern):
    """exp(-r), where r = |(x - y) / bandwidth|: the Matern kernel of smoothness 1/2."""

    def __init__(self, bandwidth: Bandwidth = 1.0):
        super().__init__(0.5, bandwidth)


class IMQ(Radial):
    """The inverse multiquadric (1 + r^2)^-exponent, where r = |(x - y) / bandwidth|."""

    exponent: float = eqx.field(static=True)

    def __init__(self, bandwidth: Bandwidth = 1.0, exponent: float = 0.5):
        self.exponent = check_number(exponent, "exponent", 0, math.inf)
        HasBandwidth.__init__(self, bandwidth)

    def profile(self, squared_distance: Float[Array, "..."]) -> Float[Array, "..."]:
        base = 1 + squared_distance
        halves = 2 * self.exponent
        if halves.is_integer() and halves <= 8:
            return lax.rsqrt(base) ** int(halves)
        return exp(-self.exponent * jnp.log(base))

    @property
    def smooth(self) -> bool:
        return True

    def _build_power(self, alpha: float, dimension: int) -> Kernel:
        if alpha != 0.5:
            raise self._make_power_error(alpha, dimension, "alpha = 0.5 or 1")
        # The exact root has no closed form; this one's Fourier transform dominates it.
        return IMQ(self.bandwidth, self.exponent / 2 + dimension / 4)


class Energy(Radial):
    """|x| + |y| - |x - y|, in bandwidths. Its squared MMD is the energy distance."""

    def profile(self, squared_distance: Float[Array, "..."]) -> Float[Array, "..."]:
        return -compute_safe_sqrt(squared_distance)

    @property
    def shift_invariant(self) -> bool:
        return False

    @property
    def supports_centring(self) -> bool:
        return True

    @property
    def is_differentiable(self) -> bool:
        return False

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        radial = super().__call__
        return radial(x, y) - radial(x, 0) - radial(y, 0)

    def compute_tile(self, rows: Array, columns: Array, exact: Exactness) -> Array:
        return (
            super().compute_tile(rows, columns, exact)
            + compute_safe_sqrt(rows[:, -2:-1])
            + compute_safe_sqrt(columns[-2:-1])
        )

    def compute_diagonal(self, rows: Array) -> Float[Array, " n"]:
        return 2 * compute_safe_sqrt(rows[:, -2])
