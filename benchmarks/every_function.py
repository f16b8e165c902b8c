"""The time of every public function, on small and large inputs that nothing was tuned on."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

import jax_kt as kt

from .common.tables import write_table
from .common.timing import time_call

GAMMA_SHAPE = 4

NamedCall = tuple[str, Callable[[], Any]]


class Shape(NamedTuple):
    draw_count: int
    dimension: int
    size: int
    dtype: type = np.float32


FUNCTION_SHAPES = {"small": Shape(700, 3, size=20), "large": Shape(21_000, 6, size=100)}
THIN_SHAPES = [
    Shape(130, 1, size=1),
    Shape(3001, 6, size=1500),
    Shape(21_000, 50, size=100, dtype=np.float64),
    Shape(21_000, 768, size=100),
]
MMD_SHAPE = Shape(10**5, 10, size=1000)


def measure_times() -> None:
    measure_functions()
    measure_thin_shapes()
    measure_mmd_gradient()


def measure_functions() -> None:
    header = ["call"]
    seconds_by_call = defaultdict(list)
    for label, shape in FUNCTION_SHAPES.items():
        header += [f"{label}, first call", f"{label}, warm"]
        for name, call in iterate_calls(shape):
            timing = time_call(call, warm_count=1)
            seconds_by_call[name] += [timing.first_seconds, timing.warm_seconds]
        # Each compiled program holds hundreds of memory maps, of which Linux allows 65,530.
        jax.clear_caches()
    rows = [[name, *seconds] for name, seconds in seconds_by_call.items()]
    write_table("functions", header, rows)


def iterate_calls(shape: Shape) -> Iterator[NamedCall]:
    """Yield the calls lazily, so that no function runs as set-up before its own call is timed."""
    key = jax.random.key(0)
    points = draw_points(shape)
    scores = (GAMMA_SHAPE - 1) / points - 1 / compute_scales(shape)
    yield from iterate_thinning_calls(key, points, scores, shape.size)
    coreset = kt.thin(key, points, shape.size)
    yield from iterate_coreset_calls(key, points, scores, coreset)
    yield from iterate_estimate_calls(key, points, coreset)
    yield from iterate_building_block_calls(key, points, coreset)


def iterate_thinning_calls(
    key: jax.Array, points: np.ndarray, scores: np.ndarray, size: int
) -> Iterator[NamedCall]:
    thin = partial(kt.thin, key, points, size)
    yield "`thin`", thin
    yield "`thin` under `jit`", partial(jax.jit(partial(kt.thin, size=size)), key, points)
    yield "`thin`, weights", partial(thin, weights=points[:, 0] ** 3)
    yield "`thin`, scores", partial(thin, scores=scores)
    focus = points[:, 0] * points[:, 1]
    yield "`thin`, focus and keep", partial(thin, focus=focus, keep=np.arange(9))
    yield "`SteinThinning`", partial(thin, scores=scores, method=kt.SteinThinning())
    methods = [
        kt.CompressPP(),
        kt.KernelThinning(),
        kt.Herding(),
        kt.StandardThinning(),
        kt.Recombination(),
        kt.RPCholesky(),
    ]
    for method in methods:
        yield f"`{type(method).__name__}`", partial(thin, method=method)
    yield "`Stream`", lambda: kt.Stream(points, size).update(key, points).finish(key)

    sampler = blackjax.mala(lambda position: -0.5 * position @ position, step_size=0.5)
    state = sampler.init(jnp.zeros(points.shape[1]))
    yield "`thin_sampler`, MALA", partial(kt.thin_sampler, key, sampler, state, len(points), size)


def iterate_coreset_calls(
    key: jax.Array, points: np.ndarray, scores: np.ndarray, coreset: kt.Coreset
) -> Iterator[NamedCall]:
    subset = coreset.take(points)
    size = len(subset)
    yield "`reweight`", partial(kt.reweight, points, coreset)
    yield "`report`", partial(kt.report, points, coreset)
    sizes = [size // 4, size // 2, size]
    yield "`error_curve`, three sizes", partial(kt.error_curve, key, points, sizes)
    yield "`mmd`", partial(kt.mmd, points, subset, coreset.kernel)
    yield "`ksd`", partial(kt.ksd, points, scores)
    yield "`fit_kernel`", partial(kt.fit_kernel, coreset.kernel, subset, np.sqrt(subset[:, 0]))
    x, y = np.split(points, [len(points) * 2 // 5])
    yield "`two_sample_test`", partial(kt.two_sample_test, key, x, y)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "coreset.kt"
        yield "`save`", partial(kt.save, path, coreset)
        yield "`load`", partial(kt.load, path)


def iterate_estimate_calls(
    key: jax.Array, points: np.ndarray, coreset: kt.Coreset
) -> Iterator[NamedCall]:
    values = np.sqrt(coreset.take(points).sum(axis=1))
    threshold = np.quantile(values, 0.9)
    yield "`estimate`, with its mean", lambda: kt.estimate(points, coreset, values).mean
    result = kt.estimate(points, coreset, values)
    yield "`quantile`", partial(result.quantile, 0.95)
    yield "`exceeds`", partial(result.exceeds, threshold)
    yield "`suggest_indices`, ten", partial(result.suggest_indices, key, 10, exceeds=threshold)
    yield "`predict_values`", result.predict_values
    yield "`compute_sensitivity`", result.compute_sensitivity


def iterate_building_block_calls(
    key: jax.Array, points: np.ndarray, coreset: kt.Coreset
) -> Iterator[NamedCall]:
    kernel = coreset.kernel
    size = len(coreset.indices)
    yield "`kernel_halve`", partial(kt.kernel_halve, key, points, kernel)
    yield "`kt_split`", partial(kt.kt_split, key, points, kernel, size)
    yield "`kt_swap`", partial(kt.kt_swap, points, kernel, np.arange(size))
    yield "`self_balancing_walk`", partial(kt.self_balancing_walk, key, points, 1e4)
    yield "`median_heuristic`", partial(kt.median_heuristic, points)


def measure_thin_shapes() -> None:
    rows = []
    for shape in THIN_SHAPES:
        with jax.enable_x64(shape.dtype == np.float64):
            call = partial(kt.thin, jax.random.key(0), draw_points(shape), shape.size)
            timing = time_call(call, warm_count=1)
        labels = [shape.draw_count, shape.dimension, shape.size, shape.dtype.__name__]
        rows.append([*labels, timing.first_seconds, timing.warm_seconds])
    write_table("shapes", ["n", "d", "size", "dtype", "first call, s", "warm, s"], rows)


def measure_mmd_gradient() -> None:
    x = jnp.asarray(draw_points(MMD_SHAPE))
    arguments = (x, 1.01 * x[: MMD_SHAPE.size], kt.Gaussian(20.0))
    seconds = []
    for function in (kt.mmd, jax.grad(kt.mmd, argnums=(0, 1, 2))):
        program = jax.jit(function).lower(*arguments).compile()
        seconds.append(time_call(partial(program, *arguments), warm_count=0).first_seconds)
    write_table("mmd", ["value, s", "gradient, s"], [seconds])


def draw_points(shape: Shape) -> np.ndarray:
    """Return gamma draws, which are skewed, off-centre and unequally scaled."""
    generator = np.random.default_rng(shape.draw_count)
    draws = generator.standard_gamma(GAMMA_SHAPE, (shape.draw_count, shape.dimension), shape.dtype)
    return draws * compute_scales(shape)


def compute_scales(shape: Shape) -> np.ndarray:
    return np.linspace(1, 3, shape.dimension, dtype=shape.dtype)
