"""Write results as Markdown tables into the manual."""

import contextlib
import fcntl
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
PAGE_PATHS = [
    PROJECT_ROOT / "README.md",
    PROJECT_ROOT / "docs" / "benchmarks.md",
    PROJECT_ROOT / "docs" / "experiments.md",
]


def write_table(name: str, header: Sequence[str], rows: Sequence[Sequence[str | float]]) -> None:
    """Print a table, and write it below each `<!-- table: name -->` in `PAGE_PATHS`."""
    table = ""
    for row in [header, ["---"] * len(header), *rows]:
        table += f"| {' | '.join(map(_format_cell, row))} |\n"
    print(f"\n{name}\n\n{table}", flush=True)

    marker = f"<!-- table: {name} -->"
    marker_and_old_table = re.compile(re.escape(marker) + r"\n+(?:\|.*\n)*\n*")
    for path in PAGE_PATHS:
        with acquire_file_lock(path):
            text = path.read_text("utf-8")
            text = marker_and_old_table.sub(lambda match: f"{marker}\n\n{table}\n", text)
            path.write_text(text.rstrip("\n") + "\n", "utf-8")


@contextlib.contextmanager
def acquire_file_lock(path: Path) -> Iterator[None]:
    """Stop sections that run in parallel from overwriting each other's edits of `path`."""
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _format_cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    # From 999.5 on, three significant digits would print with an exponent.
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
