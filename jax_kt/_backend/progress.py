"""How long a compiled program is, and how far it has got."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Jaxpr, jaxprs_in_params

from . import interrupts

# For a loop whose length is known only at run time.
_TYPICAL_TRIP_COUNT = 64


class _Display:
    """Shows the outermost running loop. Compiled programs outlive calls, so it is shared."""

    def __init__(self):
        self.bar: Any = None
        self.label = ""

    def update_bar(self, label: str, total: Any) -> None:
        from tqdm.auto import tqdm

        interrupts.raise_if_interrupted()
        if self.bar is None:
            self.bar = tqdm(desc=label, total=int(total), leave=False)
            self.label = label
        if label == self.label:
            self.bar.update()
            if self.bar.n >= self.bar.total:
                self.close_bar()

    def close_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None


display = _Display()


@contextlib.contextmanager
def show_progress() -> Iterator[None]:
    try:
        import tqdm  # noqa: F401
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: install the `progress` extra.") from error
    try:
        yield
    finally:
        display.close_bar()


def count_operations(program: Jaxpr, trip_count: int = _TYPICAL_TRIP_COUNT) -> float:
    """Roughly how many numbers a program computes, by its longest branches.

    Loops of unknown length make so many `trip_count` in all, however they are nested.
    """
    total = 0.0
    for equation in program.eqns:
        is_open = equation.primitive.name == "while"
        parts = [
            count_operations(p, 1 if is_open else trip_count)
            for p in jaxprs_in_params(equation.params)
        ]
        if parts:
            total += max(parts) * (trip_count if is_open else equation.params.get("length", 1))
        else:
            output_count = sum(math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
            total += output_count * _estimate_cost_per_output(equation)
    return total


def _estimate_cost_per_output(equation: Any) -> float:
    """The cost of each number that a step returns. LAPACK does a few operations at a time."""
    is_cubic = equation.primitive.name in ("cholesky", "triangular_solve")
    return equation.invars[0].aval.shape[-1] / 4 if is_cubic else 1
