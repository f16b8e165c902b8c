"""Command-line options. Notebooks parse them with `parse_known_args`, as Jupyter adds its own."""

import argparse
from collections.abc import Collection
from pathlib import Path


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--pictures", type=Path, default=Path(), help="the output directory")
    return parser


def add_decay_options(parser: argparse.ArgumentParser, largest_power: int) -> None:
    """Add the range of input sizes n, and the number of repetitions at each."""
    parser.add_argument("--smallest", type=int, default=4, help="n starts at 4 to this power")
    parser.add_argument(
        "--largest", type=int, default=largest_power, help="n ends at 4 to this power"
    )
    parser.add_argument("--seeds", type=int, default=10, help="the number of runs for each n")


def add_subset_option(parser: argparse.ArgumentParser, flag: str, names: Collection[str]) -> None:
    """Add an option that selects a subset of `names`. The default is all of them."""
    parser.add_argument(flag, nargs="+", choices=list(names), default=list(names))
