"""Arrays in NumPy's file format."""

import io
import math

import numpy as np


def read_array(buffer: io.BytesIO) -> np.ndarray:
    """Read the next array. Unlike `np.load`, this allocates nothing that a header merely claims."""
    np.lib.format.read_magic(buffer)
    shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(buffer)
    content = buffer.read(math.prod(shape) * dtype.itemsize)
    array = np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran_order else "C")
    return array.astype(dtype.newbyteorder("="))


def get_storage_dtype(dtype: np.dtype) -> np.dtype:
    """NumPy's format has no name for bfloat16 and the like, so they are stored as their bits."""
    return np.dtype(f"u{dtype.itemsize}") if dtype.kind == "V" else dtype
