"""Executables in the user's cache directory. Loading one needs neither tracing nor compilation.

JAX's own persistent cache is a global setting, and finds a program only after tracing it.
"""

import contextlib
import gzip
import hashlib
import importlib.metadata
import io
import os
import pickle
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import equinox as eqx
import jax
import jaxlib
import numpy as np
import platformdirs
from jax.experimental import serialize_executable
from jax.stages import Compiled

MAX_CACHE_BYTES = 2**28
# Code from these packages is pinned by `_VERSIONS`.
_PINNED_PACKAGES = {"jax_kt", "jax", "jaxlib", "equinox", "numpy", "builtins"}
# Read at import, so that it describes the code that runs even if the files then change.
_SOURCES = [
    hashlib.sha256(path.read_bytes()).hexdigest()
    for path in sorted(Path(__file__).parents[1].rglob("*.py"))
]
_VERSIONS = (
    _SOURCES,
    sys.version,
    [package.__version__ for package in (jax, jaxlib, eqx, np)],
    importlib.metadata.version("optax"),
)


class _KnownCodePickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if (
            isinstance(item, type | FunctionType)
            and item.__module__.split(".")[0] not in _PINNED_PACKAGES
        ):
            raise pickle.PicklingError(item)
        return NotImplemented


def compute_cache_key(code: Any, details: Any, device: Any) -> str | None:
    """A digest of all that decides a program. None if the cache is off, or `code` holds a
    function or class of the user's, which may have been edited since any earlier process.
    """
    if os.environ.get("JAX_KT_CACHE") == "0" or not _SOURCES:
        return None
    # An executable that came from JAX's own cache serialises without its machine code.
    if jax.config.values["jax_compilation_cache_dir"]:
        return None
    pickled = io.BytesIO()
    pickler = _KnownCodePickler(pickled)
    # Otherwise the bytes depend on which equal objects happen to be identical.
    pickler.fast = True
    try:
        pickler.dump(code)
        # Machines that share a home directory may not share an instruction set. jaxlib may move
        # this private function, and the cache is then off.
        from jaxlib.xla_client import get_topology_for_devices

        machine = get_topology_for_devices([device]).fingerprint()
    except Exception:
        return None
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    context = _VERSIONS, machine, device.id, device.client.platform_version, flags, details
    return hashlib.sha256(pickled.getvalue() + repr(context).encode()).hexdigest()


def load_program(name: str, device: Any) -> Compiled | None:
    """None if the file is missing or damaged, which gzip's checksum shows."""
    with contextlib.suppress(Exception):
        path = _get_cache_directory() / name
        code, inputs, outputs = pickle.loads(gzip.decompress(path.read_bytes()))
        _link_lapack()
        program = serialize_executable.deserialize_and_load(
            code, inputs, outputs, device.client, [device]
        )
        with contextlib.suppress(OSError):
            os.utime(path)
        return program
    return None


def save_program(name: str, program: Compiled) -> None:
    """Then drop the files that have gone unused for longest. Failing costs only time."""
    with contextlib.suppress(Exception):
        cache_directory = _get_cache_directory()
        content = gzip.compress(pickle.dumps(serialize_executable.serialize(program)), 1)
        with tempfile.NamedTemporaryFile(dir=cache_directory, delete=False) as file:
            file.write(content)
        os.replace(file.name, cache_directory / name)
        total = 0
        for entry in sorted(os.scandir(cache_directory), key=lambda entry: -entry.stat().st_mtime):
            total += entry.stat().st_size
            if total > MAX_CACHE_BYTES:
                Path(entry).unlink(missing_ok=True)


@cache
def _link_lapack() -> None:
    """JAX does so only when it lowers a call to it. A call before that would crash."""
    jax.jit(jax.lax.linalg.cholesky).trace(np.eye(1)).lower(lowering_platforms=("cpu",))


def _get_cache_directory() -> Path:
    """Its files are run as code, so nobody else may be able to write there."""
    cache_directory = platformdirs.user_cache_path("jax_kt", appauthor=False)
    cache_directory.mkdir(0o700, parents=True, exist_ok=True)
    status = cache_directory.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(cache_directory)
    return cache_directory
