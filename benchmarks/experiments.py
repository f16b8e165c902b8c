"""Run the notebooks, and rewrite their pictures in docs/ and the tables of docs/experiments.md.

Run `python -m benchmarks.experiments`. It needs the `examples` extra.
"""

import argparse
import re
import runpy
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .common.processes import run_in_new_process
from .common.tables import PROJECT_ROOT, write_table

NOTEBOOK_DIRECTORY = PROJECT_ROOT / "notebooks"
PICTURE_DIRECTORY = PROJECT_ROOT / "docs"
PICTURE_ARGUMENTS = ["--pictures", str(PICTURE_DIRECTORY)]


class Notebook(NamedTuple):
    """`table_variables` maps the name of a table's marker to the variable that holds the table."""

    arguments: Sequence[str] = PICTURE_ARGUMENTS
    table_variables: Mapping[str, str] = {}


NOTEBOOKS = {
    "quickstart": Notebook(["--picture", str(PICTURE_DIRECTORY / "quickstart.png")]),
    "blackjax_chains": Notebook(),
    "lynx_hare": Notebook(),
    "failure_probability": Notebook(),
    "bandwidths": Notebook(),
    "bandwidth_study": Notebook(table_variables={"learned bandwidths": "error_table"}),
    "decay_rates": Notebook(
        [*PICTURE_ARGUMENTS, "--largest", "8", "--largest-quadratic", "7"],
        table_variables={"decay rates": "slope_table"},
    ),
    "variants": Notebook(
        table_variables={
            "variants by kernel": "mmd_table",
            "variants by function": "function_table",
        }
    ),
    "ode_posteriors": Notebook(
        [*PICTURE_ARGUMENTS, "--seeds", "5"],
        table_variables={"ode chains": "mmd_table", "ode forecasts": "forecast_table"},
    ),
}


def run_notebook(name: str) -> None:
    """This changes `sys.path` and `sys.argv`, so it needs a process of its own."""
    notebook = NOTEBOOKS[name]
    sys.path.insert(0, str(NOTEBOOK_DIRECTORY))
    sys.argv[1:] = notebook.arguments
    variables = runpy.run_path(str(NOTEBOOK_DIRECTORY / f"{name}.py"))
    for table_name, variable_name in notebook.table_variables.items():
        header, *rows = variables[variable_name]
        write_table(table_name, header, rows)


def draw_report_picture() -> None:
    """Run the first example of the manual's page on reports, and save its figure."""
    page = (PICTURE_DIRECTORY / "report.md").read_text("utf-8")
    variables = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], variables)
    variables["figure"].savefig(PICTURE_DIRECTORY / "report.png", dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["report", *NOTEBOOKS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="what to run")
    for name in parser.parse_args().only:
        start_time = time.perf_counter()
        if name == "report":
            draw_report_picture()
        else:
            run_in_new_process(run_notebook, name)
        print(f"{name}: {time.perf_counter() - start_time:.0f} s", flush=True)


if __name__ == "__main__":
    main()
