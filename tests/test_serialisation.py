"""`save` and `load`: round trips, the schema, and corrupt files."""

import collections
import dataclasses
import io
import json
import stat
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from file_format_1.generate import Linear

import jax_kt as kt
from jax_kt._serialisation import migrations
from jax_kt._serialisation.schema import RECORDS

KEY = jax.random.key(0)
SAMPLES = reference.draw_normal(300, 2)
FRAME = pd.DataFrame({"a": SAMPLES[:, 0], 7: SAMPLES[:, 1], "w": np.exp(SAMPLES[:, 0])})
FORMAT_1_PATH = Path(__file__).parent / "file_format_1" / "frame.kt"
CORRUPT_MESSAGE = "truncated or corrupt"


def build_coreset(kernel=None):
    return kt.thin(KEY, FRAME, 10, kernel=kernel, weights="w", method=kt.StandardThinning())


def read_archive(path):
    arrays = dict(np.load(path))
    return json.loads(arrays.pop("jax_kt").tobytes()), arrays


def write_archive(path, layout, arrays):
    text = layout if isinstance(layout, str) else json.dumps(layout)
    with path.open("wb") as file:
        np.savez(file, jax_kt=np.frombuffer(text.encode(), np.uint8), **arrays)


def generate_replacements(node, replace):
    """Copies of a JSON value in which one node, at any depth, is `replace(node)`."""
    yield replace(node)
    if isinstance(node, list | dict):
        for key in node if isinstance(node, dict) else range(len(node)):
            for child in generate_replacements(node[key], replace):
                copy = node.copy()
                copy[key] = child
                yield copy


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.kt"


@pytest.fixture(params=["format_1", "coreset", "stream"])
def saved_path(request, path):
    if request.param == "format_1":
        path.write_bytes(FORMAT_1_PATH.read_bytes())
    elif request.param == "coreset":
        kt.save(path, build_coreset())
    else:
        kt.save(path, kt.Stream({"x": SAMPLES[:, 0]}, 10, kt.IMQ()))
    return path


@pytest.mark.parametrize("record_name", RECORDS)
def test_schema_lists_every_field_of_class(record_name):
    """A new field needs an entry in schema.py, and a value for old files in migrations.py."""
    record = RECORDS[record_name]
    if issubclass(record.cls, tuple):
        expected = record.cls._fields
    elif record.cls is kt.Estimates:
        # Everything else in it is computed from this.
        expected = ["_stored_data"]
    else:
        expected = [field.name for field in dataclasses.fields(record.cls)]
    assert sorted(field.attribute for field in record.fields.values()) == sorted(expected)


def test_schema_lists_every_public_kernel():
    classes = [getattr(kt, name) for name in kt.__all__ if isinstance(getattr(kt, name), type)]
    kernels = {cls for cls in classes if issubclass(cls, kt.Kernel)} - {kt.Kernel, kt.Radial}
    assert kernels <= {record.cls for record in RECORDS.values()}


def test_migrations_run_in_order_from_format_of_file(path, monkeypatch):
    def append_digit(digit):
        return {"Coreset": lambda fields: fields | {"weights": 10 * fields["weights"] + digit}}

    current_format = migrations.FILE_FORMAT
    assert list(migrations.MIGRATIONS) == list(range(1, current_format))
    coreset = build_coreset(kt.Gaussian())
    kt.save(path, coreset)
    monkeypatch.setitem(migrations.MIGRATIONS, current_format - 1, append_digit(7))
    monkeypatch.setitem(migrations.MIGRATIONS, current_format, append_digit(1))
    monkeypatch.setitem(migrations.MIGRATIONS, current_format + 1, append_digit(2))
    monkeypatch.setattr(migrations, "FILE_FORMAT", current_format + 2)
    np.testing.assert_allclose(kt.load(path).weights, 100 * coreset.weights + 12)


@pytest.mark.parametrize(
    "kernel",
    [None, 2 * kt.Matern(1.7, [1, 2]) * kt.Sinc() + kt.IMQ(2, 0.7), kt.Laplace(), kt.BSpline(5)],
)
def test_coreset_round_trip(kernel, path):
    coreset = build_coreset(kernel)
    kt.save(path, coreset)
    assert eqx.tree_equal(kt.load(path), coreset, typematch=True)
    pd.testing.assert_frame_equal(kt.load(path).take(FRAME), coreset.take(FRAME))


def test_stein_kernel_round_trip(path):
    kernel = kt.Stein(kt.IMQ(2.0), unitless=True, moving=np.array([True, False]))
    kt.save(path, dataclasses.replace(build_coreset(), kernel=kernel))
    assert eqx.tree_equal(kt.load(path).kernel, kernel)


def test_user_kernel_requires_template_and_restores_parameters(path):
    coreset = build_coreset(Linear(jnp.array(3.0)) + kt.Gaussian(2.0))
    kt.save(path, coreset)
    for like in (None, Linear(jnp.ones(2)) + kt.Gaussian()):
        with pytest.raises(ValueError, match="like="):
            kt.load(path, like)
    template = Linear(jnp.array(1.0)) + kt.Gaussian()
    for like in (template, build_coreset(template)):
        assert eqx.tree_equal(kt.load(path, like), coreset)


@pytest.mark.slow
def test_stream_resumes_without_template(path):
    Position = collections.namedtuple("Position", ["x", "more"])
    more = {"half": SAMPLES[:, 0].astype(jnp.bfloat16), "none": None, "n": [np.arange(300)]}
    batch = Position(SAMPLES + 1e9, more)
    stream = kt.Stream(batch, 10).update(KEY, batch)
    kt.save(path, stream)
    assert eqx.tree_equal(kt.load(path, like=stream), stream)
    resumed = kt.load(path).update(KEY, batch)
    assert eqx.tree_equal(resumed.state, stream.update(KEY, batch).state)
    expected = Position(0, {"half": 1, "n": [2], "none": None})
    assert resumed.structure.unflatten(range(3))._asdict() == expected._asdict()
    eqx.tree_serialise_leaves(path, stream)
    assert eqx.tree_equal(kt.load(path, like=kt.Stream(batch, 10)), stream)


def test_stream_keeps_variable_order_and_precision(path):
    stream = kt.Stream(collections.OrderedDict(tau=SAMPLES[:, 0], mu=SAMPLES[:, 1]), 10)
    kt.save(path, stream)
    assert kt.load(path).structure == stream.structure
    with jax.enable_x64(True), pytest.raises(ValueError, match="jax_enable_x64=False"):
        kt.load(path)


def test_equinox_stream_with_current_default_kernel_round_trip(path):
    kernel = build_coreset().kernel
    stream = kt.Stream(FRAME[["a", 7]].to_numpy(), 10, kernel)
    eqx.tree_serialise_leaves(path, stream)
    assert eqx.tree_equal(kt.load(path, like=jax.tree.map(jnp.ones_like, stream)).kernel, kernel)


def test_failed_write_keeps_existing_file(path, monkeypatch):
    kt.save(path, build_coreset())
    content = path.read_bytes()

    def write_partially(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", write_partially)
    with pytest.raises(OSError, match="No space"):
        kt.save(path, build_coreset(kt.Gaussian()))
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


def test_save_rejects_value_that_load_would_reject(path):
    with pytest.raises(ValueError, match=r"Cannot save value: Coreset.weights .* shape \(3,\)"):
        kt.save(path, eqx.tree_at(lambda coreset: coreset.weights, build_coreset(), jnp.ones(3)))
    assert not path.exists()


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_overwrite_keeps_permissions(mode, path):
    path.touch()
    path.chmod(mode)
    kt.save(path, build_coreset())
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert kt.load(path).draws == 300


@pytest.mark.parametrize("name_length", [233, 255])
def test_save_accepts_long_file_name(name_length, tmp_path):
    path = tmp_path / ("x" * name_length)
    kt.save(path, build_coreset())
    assert kt.load(path).draws == 300


def test_load_rejects_foreign_and_newer_files(path):
    np.savez(path.with_suffix(".npz"), x=SAMPLES)
    np.save(path.with_suffix(".npy"), SAMPLES)
    path.with_suffix(".csv").write_text("a,b\n1,2\n")
    for suffix in (".npz", ".npy", ".csv"):
        with pytest.raises(ValueError, match=CORRUPT_MESSAGE):
            kt.load(path.with_suffix(suffix))
    write_archive(path, {"format": 99}, {})
    with pytest.raises(ValueError, match=r"format 99.*newer"):
        kt.load(path)
    with pytest.raises(FileNotFoundError):
        kt.load(path.with_suffix(".missing"))


def test_load_rejects_truncated_file(saved_path):
    content = saved_path.read_bytes()
    for length in np.linspace(0, len(content) - 1, 50, dtype=int):
        saved_path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=CORRUPT_MESSAGE):
            kt.load(saved_path)


def test_load_rejects_truncated_equinox_file(path):
    stream = kt.Stream(SAMPLES, 10, kt.Gaussian())
    eqx.tree_serialise_leaves(path, stream)
    content = path.read_bytes()
    array_starts = [index for index in range(len(content)) if content.startswith(b"\x93N", index)]
    for length in [*array_starts, *np.linspace(1, len(content) - 1, 20, dtype=int)]:
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            kt.load(path, like=stream)


@pytest.mark.slow
def test_bit_flip_raises_or_leaves_value_unchanged(path):
    """Only the flips in unused zip metadata, such as timestamps, may load."""
    content = FORMAT_1_PATH.read_bytes()
    expected = kt.load(FORMAT_1_PATH)
    rejected_count = 0
    for bit_index in np.random.default_rng(0).choice(8 * len(content), 500):
        corrupted = bytearray(content)
        corrupted[bit_index // 8] ^= 1 << bit_index % 8
        path.write_bytes(corrupted)
        try:
            actual = kt.load(path)
        except ValueError:
            rejected_count += 1
        else:
            assert eqx.tree_equal(actual, expected)
    assert rejected_count > 400


@pytest.mark.slow
def test_load_rejects_wrong_json_type_at_any_node(saved_path):
    layout, arrays = read_archive(saved_path)
    for corrupted in generate_replacements(layout, lambda node: {"unexpected": 1}):
        write_archive(saved_path, corrupted, arrays)
        with pytest.raises(ValueError, match=CORRUPT_MESSAGE):
            kt.load(saved_path)


@pytest.mark.parametrize(
    "field, value",
    [("draws", "300"), ("draws", True), ("draws", 299), ("indices", 3), ("kernel", None)],
)
def test_load_rejects_invalid_field_value(field, value, path):
    layout, arrays = read_archive(FORMAT_1_PATH)
    layout["value"][1][field] = value
    write_archive(path, layout, arrays)
    with pytest.raises(ValueError, match=f"{CORRUPT_MESSAGE}.*{field}"):
        kt.load(path)


@pytest.mark.slow
def test_load_rejects_missing_or_altered_array(saved_path):
    layout, arrays = read_archive(saved_path)
    for name, array in arrays.items():
        others = {key: value for key, value in arrays.items() if key != name}
        altered_arrays = [np.stack([array] * 7), array.astype(np.int16), array.astype(object)]
        if array.ndim:
            altered_arrays.append(array[..., 1:])
        for replacement in [{}, *({name: altered} for altered in altered_arrays)]:
            write_archive(saved_path, layout, others | replacement)
            with pytest.raises(ValueError, match=CORRUPT_MESSAGE):
                kt.load(saved_path)


def test_load_rejects_deep_nesting_and_other_root_values(path):
    for depth in (0, 1, 400, 100_000):
        value = '["list", [' * depth + "1" + "]]" * depth
        write_archive(path, f'{{"format": 1, "value": {value}}}', {})
        with pytest.raises(ValueError, match=CORRUPT_MESSAGE):
            kt.load(path)


def test_load_rejects_header_that_claims_huge_array(path):
    buffer = io.BytesIO()
    header = {"descr": "<i4", "fortran_order": False, "shape": (10**15,)}
    np.lib.format.write_array_header_1_0(buffer, header)
    path.write_bytes(buffer.getvalue())
    with pytest.raises(ValueError, match=CORRUPT_MESSAGE):
        kt.load(path)
