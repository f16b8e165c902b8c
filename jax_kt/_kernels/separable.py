"""Kernels that are a product of one factor for each coordinate."""

import abc
import math
from fractions import Fraction

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Shaped

from .._validation import check_integer
from .bandwidth import Bandwidth, HasBandwidth
from .base import Exactness, Kernel
from .pairwise import fold_coordinates

# Higher orders cancel too much in float32.
_MAX_ORDER = 11


class Separable(HasBandwidth):
    formula = "compute_factor"

    @abc.abstractmethod
    def compute_factor(self, z: Float[Array, "..."]) -> Float[Array, "..."]:
        """One coordinate's factor, 1 at 0, at a difference measured in bandwidths."""

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        return jnp.prod(self.compute_factor(self.scale_difference(x, y)))

    @property
    def loops_over_coordinates(self) -> bool:
        return True

    def compute_features(self, points: Array) -> Array:
        return self.scale_points(points)

    def compute_tile(self, rows: Array, columns: Array, exact: Exactness) -> Array:
        return fold_coordinates(
            lambda tile, x, y: tile * self.compute_factor(x - y), 1, rows, columns
        )

    def compute_diagonal(self, rows: Array) -> Float[Array, " n"]:
        return jnp.ones(len(rows), rows.dtype)


class BSpline(Separable):
    """In each coordinate, `order` + 1 boxes of width `bandwidth`, convolved; `order` is odd."""

    order: int = eqx.field(static=True)

    def __init__(self, order: int = 3, bandwidth: Bandwidth = 1.0):
        self.order = check_integer(order, "order", 1)
        if order % 2 == 0 or order > _MAX_ORDER:
            raise ValueError(f"order must be odd and at most {_MAX_ORDER}, got {order}.")
        HasBandwidth.__init__(self, bandwidth)

    @property
    def is_differentiable(self) -> bool:
        return self.order > 1

    def compute_factor(self, z: Float[Array, "..."]) -> Float[Array, "..."]:
        boxes = self.order + 1
        knots = {boxes // 2 - j: (-1) ** j * math.comb(boxes, j) for j in range(boxes // 2)}
        peak = sum(weight * knot**self.order for knot, weight in knots.items())
        # The sum is taken from the edge of the support inwards, where least cancels.
        depths = {knot: knot - jnp.where(z < 0, -z, z) for knot in knots}
        terms = (knots[k] / peak * jnp.where(d > 0, d, 0) ** self.order for k, d in depths.items())
        return jnp.asarray(sum(terms))

    def _build_power(self, alpha: float, dimension: int) -> Kernel:
        total = self.order + 1
        boxes = round(alpha * total)
        if not math.isclose(boxes, alpha * total):
            raise self._make_power_error(alpha, dimension, f"a multiple of 1/{total} from 0.5 to 1")
        # An odd number of boxes is not positive definite, so one more stands in.
        return BSpline(boxes + boxes % 2 - 1, self.bandwidth)


class Sinc(Separable):
    """The product over coordinates of sin(z) / z, where z = (x - y) / bandwidth."""

    def compute_factor(self, z: Float[Array, "..."]) -> Float[Array, "..."]:
        return _compute_sinc(z, jnp.sin(z))

    def compute_features(self, points: Shaped[Array, "n d"]) -> Float[Array, "n 3*d"]:
        u = self.scale_points(points)
        return jnp.stack([u, jnp.sin(u), jnp.cos(u)], axis=2).reshape(len(u), -1)

    def compute_tile(self, rows: Array, columns: Array, exact: Exactness) -> Array:
        """Sines of differences come from those of the points, as sin is slow."""

        def multiply_factor(tile: Array, x: Array, y: Array) -> Array:
            return tile * _compute_sinc(x[0] - y[0], x[1] * y[2] - x[2] * y[1])

        rows = rows.reshape(len(rows), -1, 3)
        columns = columns.reshape(-1, 3, columns.shape[1])
        return fold_coordinates(multiply_factor, 1, rows, columns)

    def _build_power(self, alpha: float, dimension: int) -> Kernel:
        return self


def _compute_sinc(z: Array, sine: Array) -> Array:
    """sine / z, but Taylor's series near 0, where the sine may have cancelled."""
    square = z * z
    series = 0
    for j in range(6 if z.dtype == jnp.float64 else 3, -1, -1):
        series = series * -square + 1 / math.factorial(2 * j + 1)
    near = square < 0.2
    return jnp.where(near, series, sine / jnp.where(near, 1, z))


class Sobolev(Separable):
    """The periodic Sobolev kernel, for points on a torus of side `bandwidth`.

    Each coordinate's factor is 1 + 2 sum_m cos(2 pi m z) / m^(2 smoothness), scaled to 1
    at z = (x - y) / bandwidth = 0.
    """

    smoothness: int = eqx.field(static=True)

    def __init__(self, smoothness: int = 1, bandwidth: Bandwidth = 1.0):
        self.smoothness = check_integer(smoothness, "smoothness", 1)
        HasBandwidth.__init__(self, bandwidth)

    @property
    def is_differentiable(self) -> bool:
        return self.smoothness > 1

    def compute_features(self, points: Array) -> Array:
        return self.scale_points(points) % 1

    def compute_factor(self, z: Float[Array, "..."]) -> Float[Array, "..."]:
        # The series sums to a Bernoulli polynomial, which is even about 1/2.
        degree = 2 * self.smoothness
        bernoulli = [Fraction(1)]
        for m in range(1, degree + 1):
            bernoulli.append(
                sum(math.comb(m + 1, j) * b for j, b in enumerate(bernoulli)) * Fraction(-1, m + 1)
            )
        scale = -((-4 * math.pi**2) ** self.smoothness) / math.factorial(degree)
        peak = 1 + scale * float(bernoulli[-1])
        square = jnp.square(z - jnp.floor(z) - 0.5)
        value = 0
        for j in range(0, degree + 1, 2):
            at_half = (2 ** (1 - j) - 1) * float(bernoulli[j])
            value = value * square + (scale * math.comb(degree, j) * at_half + (j == degree)) / peak
        return jnp.asarray(value)

    def _build_power(self, alpha: float, dimension: int) -> Kernel:
        smoothness = round(alpha * self.smoothness)
        if not math.isclose(smoothness, alpha * self.smoothness):
            raise self._make_power_error(
                alpha, dimension, "alpha x smoothness to be a whole number"
            )
        return Sobolev(smoothness, self.bandwidth)
