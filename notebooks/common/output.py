"""Print tables and save figures."""

from pathlib import Path

from matplotlib.figure import Figure

# Rows of cells. The first row is the header.
Table = list[list[str]]


def print_table(title: str, table: Table) -> None:
    column_widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print(f"\n{title}\n")
    for row in table:
        print("  ".join(map(str.ljust, row, column_widths)))


def save_figure(figure: Figure, path: Path) -> None:
    """Add one legend for the labelled lines of all the panels, and write the file."""
    lines_by_label = {
        line.get_label(): line
        for axes in figure.axes
        for line in axes.lines
        if not line.get_label().startswith("_")
    }
    if lines_by_label:
        lines = list(lines_by_label.values())
        figure.legend(handles=lines, loc="outside upper center", ncols=len(lines), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)
    print(f"\nSaved {path}")
