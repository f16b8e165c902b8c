"""`save` and `load`. A file is a NumPy archive of arrays, one of which is their layout in JSON."""

import io
import json
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from .._coreset import Coreset
from .._estimate.estimate import Estimates
from .._execution.stream import Stream
from .._validation import is_traced
from .arrays import read_array
from .encoding import Decoder, encode_value
from .equinox_streams import read_equinox_stream
from .migrations import FILE_FORMAT
from .records import IncompatibleFileError
from .schema import ROOT_CLASSES

_LAYOUT_NAME = "jax_kt"
_ROOT_CLASS_NAMES = " or ".join(cls.__name__ for cls in ROOT_CLASSES)


def save(path: str | os.PathLike, value: Coreset | Stream | Estimates) -> None:
    """Write a coreset, a stream or the result of `estimate` to one file.

    The file holds only arrays and JSON, and loads on any platform and in later versions of jax_kt.
    Of a kernel that you wrote yourself it holds the array parameters, but not the code.

    Args:
        path: The file to write. An existing file keeps its permissions, and is unchanged if the
            write fails.
        value: A `Coreset`, a `Stream` or an `Estimates`.

    Raises:
        TypeError: If `value` has another type, or is traced by `jax.jit` or `jax.vmap`.
    """
    if not isinstance(value, ROOT_CLASSES):
        raise TypeError(
            f"save takes a path, then a {_ROOT_CLASS_NAMES}, but value is a {type(value).__name__}."
        )
    if is_traced(value):
        raise TypeError("save runs only outside jit and vmap, but value is traced.")
    arrays: dict[str, Any] = {}
    try:
        layout = {"format": FILE_FORMAT, "value": encode_value(value, arrays)}
    except ValueError as error:
        raise ValueError(f"Cannot save value: {error}.") from error
    arrays[_LAYOUT_NAME] = np.frombuffer(json.dumps(layout).encode(), np.uint8)
    _write_atomically(Path(path).resolve(), arrays)


def load(path: str | os.PathLike, like: Any = None) -> Any:
    """Read a file that `save` wrote, or a stream that `equinox.tree_serialise_leaves` wrote.

    Loading never runs code from the file.

    Args:
        path: The file to read.
        like: Needed in two cases. If the saved value has a kernel that you wrote yourself, pass
            that kernel, or a coreset or stream that has it. If Equinox wrote the file, pass a
            `Stream` that was constructed with the same arguments.

    Returns:
        The `Coreset`, `Stream` or `Estimates` that was saved.

    Raises:
        ValueError: If the file is truncated, is corrupt, needs a newer jax_kt, or does not match
            `like`.
    """
    prefix = f"Cannot load path={os.fspath(path)!r}"
    with open(path, "rb") as file:
        try:
            value = _read_file(file, like)
        except IncompatibleFileError as error:
            raise ValueError(f"{prefix}: {error}.") from None
        except MemoryError:
            raise
        # On corrupt input, the zip, NumPy and JSON parsers raise many unrelated exception types.
        except Exception as error:
            raise ValueError(
                f"{prefix}: the file is truncated or corrupt, or was not written by jax_kt.save "
                f"({error})."
            ) from error
    return value


def _write_atomically(path: Path, arrays: dict[str, Any]) -> None:
    # The name omits `path.name`, which may already be as long as the file system allows.
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _read_file(file: BinaryIO, like: Any) -> Any:
    magic_prefix = np.lib.format.MAGIC_PREFIX
    is_equinox_file = file.read(len(magic_prefix)) == magic_prefix
    file.seek(0)
    if is_equinox_file:
        return read_equinox_stream(file.read(), like)
    with zipfile.ZipFile(file) as archive:
        value = _read_archive(archive, like)
    if isinstance(value, Stream):
        _check_precision(value)
    return value


def _read_archive(archive: zipfile.ZipFile, like: Any) -> Any:
    def read_named_array(name: str) -> np.ndarray:
        # `zipfile` verifies a member's checksum only if it is read to the end.
        return read_array(io.BytesIO(archive.read(f"{name}.npy")))

    layout = json.loads(read_named_array(_LAYOUT_NAME).tobytes())
    file_format = layout["format"]
    if type(file_format) is not int or file_format < 1:
        raise ValueError(f"its format is {file_format!r}")
    if file_format > FILE_FORMAT:
        raise IncompatibleFileError(
            f"the file has format {file_format}, which needs a newer jax_kt"
        )
    value = Decoder(read_named_array, file_format).decode_value(layout["value"], like)
    if not isinstance(value, ROOT_CLASSES):
        raise ValueError(f"it holds a {type(value).__name__}, not a {_ROOT_CLASS_NAMES}")
    return value


def _check_precision(stream: Stream) -> None:
    """A stream's buffers hold its draws in the dtypes that JAX had when it was created."""
    buffer = stream.state.newest
    has_other_dtypes = any(
        leaf.dtype != jax.dtypes.canonicalize_dtype(dtype)
        for (leaf, _), dtype in zip(buffer.draws, stream.dtypes, strict=False)
    )
    if has_other_dtypes or isinstance(buffer.weights, np.ndarray):
        is_enabled = jax.dtypes.canonicalize_dtype(float) == np.float64
        raise IncompatibleFileError(f"the stream needs jax_enable_x64={not is_enabled}")
