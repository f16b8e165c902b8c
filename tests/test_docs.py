"""Run the examples of the README and the manual. The blocks of a page share one namespace."""

import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import jax
import numpy as np
import pytest

import jax_kt as kt
from jax_kt._input import readers

ROOT = Path(__file__).parents[1]
QUICK_PAGES = {"README.md", "index.md"}
EXAMPLES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```py\w*\n(.*?)```", path.read_text("utf-8"), re.DOTALL))
}
PAGES = [
    pytest.param(page, marks=() if page in QUICK_PAGES else pytest.mark.slow) for page in EXAMPLES
]


@pytest.mark.usefixtures("no_shape_checks")
@pytest.mark.parametrize("page", PAGES)
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Readers have JAX's default setting, which NumPyro requires.
    with jax.numpy_rank_promotion("allow"):
        exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {"__name__": __name__})


@pytest.mark.slow
def test_reader_example_adds_container(monkeypatch):
    (source,) = [block for block in EXAMPLES["extending.md"] if "def list_columns" in block]
    reader = ModuleType(f"{readers.__name__}.namespaces")
    exec(source, vars(reader))
    monkeypatch.setitem(sys.modules, reader.__name__, reader)
    monkeypatch.setitem(readers._READER_MODULES, ("types", "SimpleNamespace"), "namespaces")

    rng = np.random.default_rng(0)
    samples = SimpleNamespace(theta=rng.normal(size=(5000, 2)), weight=rng.uniform(size=5000))
    coreset = kt.thin(jax.random.key(0), samples, 50, weights="weight")
    points = coreset.take(samples)

    assert coreset.variables == ["theta"]
    np.testing.assert_array_equal(points.theta, samples.theta[coreset.indices])
    np.testing.assert_allclose(points.weight, coreset.weights)


def test_api_reference_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert sorted(re.findall(r"^### `(\w+)`$", page, re.MULTILINE)) == sorted(kt.__all__)
