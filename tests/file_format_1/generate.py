"""How jax_kt 0.1.0 wrote the files in this directory. They must never be regenerated.

`expected.npz` holds the inputs, and for each file the values that 0.1.0 computed from it.
"""

import dataclasses
import gzip
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr

import jax_kt as kt

SIZE = 10


class Linear(kt.Kernel):
    scale: jax.Array

    def __call__(self, x, y):
        return self.scale * x @ y


def compute_cauchy_kernel(x, y):
    return 1 / (1 + jnp.sum((x - y) ** 2))


def build_containers(samples):
    """The (300, 2) array `samples` in containers that name its columns."""
    chains = samples.reshape(3, 100, 2)
    return {
        "dict": {"mu": samples[:, 0], "nested": {"tau": [samples[:, 1:]]}},
        "frame": pd.DataFrame({"a": samples[:, 0], 7: samples[:, 1], "w": np.exp(samples[:, 0])}),
        "series": pd.Series(samples[:, 0], name="height"),
        "xarray": xr.Dataset(
            {"theta": (("chain", "draw", "school"), chains)}, coords={"school": ["Eton", "Rugby"]}
        ),
        "chains": chains,
    }


def build_coresets(samples, wide_samples):
    key = jax.random.key(0)

    def thin(samples, **options):
        return kt.thin(key, samples, SIZE, method=kt.StandardThinning(), **options)

    default = thin(samples)
    kernels = {
        "gaussian": kt.Gaussian([0.5, 2.0]),
        "laplace": kt.Laplace(1.5),
        "matern": kt.Matern(1.7, [1, 2]),
        "imq": kt.IMQ(2.0, 0.7),
        "energy": kt.Energy(3.0),
        "bspline": kt.BSpline(5, 2.0),
        "sinc": kt.Sinc(0.7),
        "sobolev": kt.Sobolev(2, 9.0),
        "compound": 2 * kt.Matern(2.5, [1, 2]) * kt.Sinc() + kt.IMQ(2, 0.7) / 3,
        "default_in_sum": default.kernel + kt.Gaussian(2.0),
        "user_class": Linear(jnp.array(3.0)) + kt.Gaussian(2.0),
        "user_function": compute_cauchy_kernel,
    }
    containers = build_containers(samples)
    coresets = {name: thin(samples, kernel=kernel) for name, kernel in kernels.items()}
    coresets |= {name: thin(containers[name]) for name in ("dict", "series", "xarray")}
    weighted = thin(samples, weights=np.exp(samples[:, 0]))
    return coresets | {
        "default": default,
        "default_offset": thin(samples + 1e9),
        "default_wide": thin(wide_samples),
        "frame": thin(containers["frame"], weights="w"),
        "chains": thin(containers["chains"], sample_ndim=2),
        "weights": weighted,
        "reweighted": kt.reweight(samples, weighted),
        "focus": thin(samples, focus=np.sin(samples[:, 0])),
        "scores": thin(samples, scores=0.3 - samples),
        "batched": jax.vmap(thin)(jnp.stack([samples, 2 * samples])),
        "stein_kernel": dataclasses.replace(default, kernel=kt.Stein(kt.IMQ(2.0))),
    }


def build_streams(draws, coresets):
    """Each has seen 9,000 draws, which fill one level and part of the input buffer."""
    key = jax.random.key(0)

    def update(kernel=None, **options):
        return kt.Stream(draws[:500], SIZE, kernel).update(key, draws, **options)

    return {
        "stream_default": update(),
        "stream_weights": update(weights=np.where(draws[:, 0] > 0, 24.0, 8.0)),
        "stream_scores": update(scores=0.25 - draws),
        "stream_gaussian": update(kt.Gaussian([0.5, 2.0])),
        "stream_given_default": update(coresets["default"].kernel),
        "stream_given_default_with_scores": update(coresets["scores"].kernel),
        # The class of the default kernel above 128 coordinates.
        "stream_given_scaled_gaussian": update(coresets["default"].kernel.gaussian),
    }


def compute_gram(kernel, points):
    return np.array([[kernel(x, y) for y in points] for x in points])


def write_files(directory):
    generator = np.random.default_rng(0)
    samples = generator.normal(size=(300, 2)) * [1, 1.2]
    wide_samples = generator.integers(-4, 5, size=(40, 130)).astype(np.float32)
    # Few distinct values keep the compressed streams small.
    draws = np.tile(np.round(8 * generator.normal(size=(1000, 2))) / 8, (9, 1)).astype(np.float32)
    expected = {"samples": samples, "wide_samples": wide_samples, "draws": draws}
    coresets = build_coresets(samples, wide_samples)
    streams = build_streams(draws, coresets)
    coresets["from_stream"] = streams["stream_scores"].finish(jax.random.key(0))[1]
    points = {
        "default_offset": samples[:4] + 1e9,
        "default_wide": wide_samples[:4],
        "series": samples[:4, :1],
        "stein_kernel": np.c_[samples[:4], -samples[:4]],
    }
    for name, coreset in coresets.items():
        kt.save(directory / f"{name}.kt", coreset)
        for field in ("indices", "weights", "input_weights", "scores", "debiased_weights", "focus"):
            if getattr(coreset, field) is not None:
                expected[f"{name}.{field}"] = np.asarray(getattr(coreset, field))
        expected[f"{name}.variables"] = np.array(coreset.variables, str)
        kernel = coreset.kernel
        if name == "batched":
            kernel = jax.tree.map(lambda leaf: leaf[1], kernel)
        expected[f"{name}.points"] = points.get(name, samples[:4])
        expected[f"{name}.gram"] = compute_gram(kernel, expected[f"{name}.points"])
    for name, stream in streams.items():
        for suffix, write in (("kt", kt.save), ("eqx", eqx.tree_serialise_leaves)):
            path = directory / f"{name}.{suffix}"
            write(path, stream)
            path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
            path.unlink()
        expected[f"{name}.occupied"] = stream.state.occupied
        expected[f"{name}.level_weight"] = stream.state.levels.weights.sum(axis=1)
        expected[f"{name}.level_point_sum"] = stream.state.levels.points.sum(axis=1)
        if stream.kernel is not None:
            expected[f"{name}.gram"] = compute_gram(stream.kernel, samples[:4])
    np.savez_compressed(directory / "expected.npz", **expected)


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
