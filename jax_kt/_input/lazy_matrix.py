"""Matrices that are read only as far as they are indexed."""

import itertools
import math
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Shaped

from .._backend.arrays import ceil_div
from .table import count_block_rows


class LazyMatrix:
    """A dask, zarr, h5py or strided array as (draws, columns), read as NumPy when indexed."""

    def __init__(self, array: Any, sample_ndim: int):
        self.array = array
        self.dtype = array.dtype
        self.sample_shape = array.shape[:sample_ndim]
        self.shape = (math.prod(self.sample_shape), math.prod(array.shape[sample_ndim:]))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Int[np.ndarray, " m"]) -> np.ndarray:
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            return self._read_range(start, stop)
        # These libraries decompress a whole chunk for one row, so nearby rows are read together.
        result = np.empty((*rows.shape, self.shape[1]), self.dtype)
        blocks = rows // count_block_rows(self.shape[1])
        for block in np.unique(blocks):
            block_rows = rows[blocks == block]
            start = block_rows.min()
            result[blocks == block] = self[start : block_rows.max() + 1][block_rows - start]
        return result

    def _read_range(self, start: int, stop: int) -> np.ndarray:
        """Read up to three parts: the end of one chain, complete chains, and the start of one."""
        if start == stop:
            return np.empty((0, self.shape[1]), self.dtype)
        chain_length = math.prod(self.sample_shape[1:])
        first_boundary = min(ceil_div(start, chain_length) * chain_length, stop)
        last_boundary = max(stop // chain_length * chain_length, start)
        parts = []
        for low, high in itertools.pairwise(sorted({start, first_boundary, last_boundary, stop})):
            chain, offset = divmod(low, chain_length)
            if high - low < chain_length:
                part = self.array[chain, offset : offset + high - low]
            else:
                part = self.array[chain : high // chain_length]
            parts.append(np.asarray(part).reshape(high - low, self.shape[1]))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class FilledMatrix(LazyMatrix):
    """A host matrix in which the rows of `mask` read as `fill_row`."""

    def __init__(self, matrix: Any, mask: Bool[np.ndarray, " n"], fill_row: Shaped[Any, "1 d"]):
        super().__init__(matrix, sample_ndim=1)
        self.mask = mask
        self.fill_row = fill_row

    def __getitem__(self, rows: slice | Int[np.ndarray, " m"]) -> np.ndarray:
        return np.where(self.mask[rows][..., None], self.fill_row, self.array[rows])
