"""Behaviour that shows only in a process of its own."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def test_quickstart_beats_standard_thinning_and_is_cached(tmp_path):
    picture = tmp_path / "picture.png"
    cache_directory = tmp_path / "cache"
    caches = {
        "JAX_COMPILATION_CACHE_DIR": str(cache_directory),
        # By default, JAX stores only the programs that took a second to compile.
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    options = ["--draws", "5000", "--size", "100", "--picture", picture]
    output = subprocess.check_output(
        [sys.executable, ROOT / "notebooks" / "quickstart.py", *options],
        env=os.environ | caches | {"JAX_KT_CACHE": "1"},
        text=True,
    )
    lines = [line for line in output.splitlines() if line.endswith("%")]
    standard_error, coreset_error = (float(line.split()[-2]) for line in lines)
    assert coreset_error < standard_error / 3
    assert picture.stat().st_size > 10_000
    assert list(cache_directory.glob("jit_run_jax_kt-*"))
    assert not (tmp_path / "jax_kt").exists()


def test_importing_starts_no_backend_and_loads_no_optional_package():
    script = (
        "import sys, jax, jax_kt\n"
        "jax.config.update('jax_num_cpu_devices', 3)  # refused once a backend has started\n"
        "jax_kt.median_heuristic({'x': [1.0]})\n"
        "assert not {'optax', 'matplotlib', 'narwhals', 'xarray', 'tqdm'} & set(sys.modules)"
    )
    assert subprocess.call([sys.executable, "-c", script]) == 0


@pytest.mark.parametrize(
    "call",
    [
        "kt.thin(key, x, 1024, kernel=kernel, method=kt.KernelThinning())",
        "kt.thin(key, x, 1024, kernel=kernel, method=kt.Herding(), progress=True)",
        "kt.mmd(x, x[:9], lambda a, b: kernel(a, b))",
        "kt.fit_kernel(kernel, x[:1000], x[:1000, 0], steps=20_000)",
    ],
)
@pytest.mark.usefixtures("on_cpu")
def test_sigint_stops_long_call(call):
    script = f"""
import signal, threading, time, jax, jax_kt as kt, numpy as np
signal.signal(signal.SIGINT, signal.default_int_handler)
x = np.random.default_rng(0).normal(size=(2**20, 2))
key = jax.random.key(0)
kernel = kt.Gaussian()

def report_start():
    while not any(thread.name.startswith("ThreadPool") for thread in threading.enumerate()):
        time.sleep(0.1)
    time.sleep(0.5)
    print("running", flush=True)

threading.Thread(target=report_start, daemon=True).start()
try:
    {call}
except KeyboardInterrupt:
    print(int(jax.numpy.arange(4).sum()))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"running\n"
            process.send_signal(signal.SIGINT)
            # Uninterrupted, the call takes most of an hour, and would block the later sum.
            assert process.communicate(timeout=60)[0] == b"6\n"
        finally:
            process.kill()


def test_second_process_compiles_nothing_and_selects_same_points(tmp_path):
    script = """
import jax, jax_kt as kt, numpy as np
key = jax.random.key(0)
compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **__: compiled.append(event.endswith("backend_compile_duration"))
)
print(kt.thin(key, np.random.default_rng(0).normal(size=(300, 2)), 20).indices.tolist())
print(sum(compiled))
"""
    environment = os.environ | {"JAX_KT_CACHE": "1", "XDG_CACHE_HOME": str(tmp_path)}
    first, later = (
        subprocess.check_output([sys.executable, "-c", script], env=environment).splitlines()
        for _ in range(2)
    )
    assert first[0] == later[0]
    assert int(first[1]) > 0
    assert int(later[1]) == 0


WORKER_SCRIPT = """
import sys
import jax, numpy as np
import jax_kt as kt
address = sys.argv[1]
rank = int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
x = np.random.default_rng(0).normal(size=(4000, 2)).astype("f")
x[2000:] += 3
sharding = jax.NamedSharding(jax.make_mesh((2,), ("draws",)), jax.P("draws"))
samples = jax.make_array_from_process_local_data(sharding, np.split(x, 2)[rank])
coreset = kt.thin(jax.random.key(0), samples, 40, method=kt.Auto("fast"))
points = coreset.take(samples)
assert np.array_equal(points, x[np.asarray(coreset.indices)])
kernel = kt.Gaussian(coreset.kernel.bandwidth)
print(float(kt.mmd(samples, points, kernel)), *np.asarray(coreset.indices))
"""


def test_two_distributed_processes_select_same_points():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [[sys.executable, "-c", WORKER_SCRIPT, address, rank] for rank in "01"]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        last_lines = [worker.communicate(timeout=240)[0].splitlines()[-1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert last_lines[0] == last_lines[1]
    mmd, *indices = last_lines[0].split()
    assert float(mmd) < 0.03
    assert abs(sum(int(index) >= 2000 for index in indices) - 20) <= 1
