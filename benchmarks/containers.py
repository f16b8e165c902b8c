"""The time that each container adds to `thin`, and the error in the counts of categories."""

import io
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
import polars as pl
import xarray as xr

import jax_kt as kt

from .common.selectors import select_with_standard_thinning, select_with_thin, select_with_twinning
from .common.tables import write_table
from .common.timing import time_call

ROW_COUNT = 10**6
SIZE = 1000
CATEGORY_SIZES = [200, 2000]
SEED_COUNT = 3


def measure_times() -> None:
    seconds = {}
    for name, samples in build_containers().items():
        timing = time_call(partial(thin_and_take, samples), warm_count=1)
        # Most containers share one compiled program, so their first call is warm too.
        seconds[name] = min(timing.first_seconds, timing.warm_seconds)
    array_seconds = seconds.pop("plain array")
    rows = [[name, duration / array_seconds] for name, duration in seconds.items()]
    write_table("container times", ["container", "relative time"], rows)


def build_containers() -> dict[str, Any]:
    """Return six coordinates in each container. A categorical column counts as three."""
    generator = np.random.default_rng(0)
    matrix = generator.normal(size=(ROW_COUNT, 6))
    columns = {name: matrix[:, index].copy() for index, name in enumerate("abcdef")}
    frame = pd.DataFrame(columns)
    npz_file = io.BytesIO()
    np.savez(npz_file, **columns)
    npz_file.seek(0)
    categorical_columns = {name: columns[name] for name in "abc"}
    categorical_columns["model"] = generator.choice(["SIR", "SEIR", "SIS"], size=ROW_COUNT)
    return {
        "plain array": matrix,
        "dict": columns,
        "pandas": frame,
        "pandas, object columns": frame.astype(object),
        "pandas, categorical": pd.DataFrame(categorical_columns),
        "Polars": pl.DataFrame(columns),
        "Polars, list column": pl.DataFrame({"x": matrix}).cast(pl.List(pl.Float64)),
        "Polars, categorical": pl.DataFrame(categorical_columns),
        "record array": frame.to_records(index=False),
        "`.npz`": np.load(npz_file),
        "xarray, draws last": xr.DataArray(matrix.T.copy(), dims=("time", "realization")),
        "xarray, four chains": xr.Dataset(
            {name: (("chain", "draw"), values.reshape(4, -1)) for name, values in columns.items()}
        ),
    }


def thin_and_take(samples: Any) -> Any:
    return kt.thin(jax.random.key(0), samples, SIZE).take(samples)


def measure_errors() -> None:
    """Compare each level's count in a subset of the diamonds data with its proportional count."""
    from plotnine.data import diamonds

    frame = diamonds.sample(10_000, random_state=0)
    indicators = pd.get_dummies(frame.select_dtypes("category")).to_numpy(float)
    matrix = np.c_[indicators, frame.select_dtypes("number").to_numpy(float)]
    selectors = {
        "jax_kt": partial(select_with_thin, frame),
        "twinning": partial(select_with_twinning, matrix),
        "random rows": partial(select_with_standard_thinning, matrix),
    }

    def compute_count_error(indices: np.ndarray) -> float:
        expected_counts = indicators.mean(axis=0) * len(indices)
        return np.abs(indicators[indices].sum(axis=0) - expected_counts).max()

    rows = []
    for size in CATEGORY_SIZES:
        worst_errors = [
            max(compute_count_error(select(size, seed)) for seed in range(SEED_COUNT))
            for select in selectors.values()
        ]
        rows.append([size, *worst_errors])
    write_table("categories", ["size", *selectors], rows)
