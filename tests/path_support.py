"""Send a small sample through the code paths for shards and chunks."""

import jax
from jax.sharding import AxisType

ROW_SPEC = jax.P("draws")


def shard_array(array, spec=ROW_SPEC, axis_type=AxisType.Explicit):
    """`array` on the four CPU devices, which form the mesh axis "draws"."""
    mesh = jax.make_mesh((4,), ("draws",), (axis_type,), devices=jax.devices("cpu"))
    return jax.device_put(array, jax.NamedSharding(mesh, spec))


def use_smallest_chunks(monkeypatch):
    """Chunks then hold at most 4,096 rows."""
    monkeypatch.setattr("jax_kt._execution.chunked.CHUNK_SIZE", 1)


def disable_gathering(monkeypatch):
    """A call then fails if it gathers the sample into one matrix."""
    monkeypatch.setattr("jax_kt._input.sample.PreparedSample.build_measure", None)
