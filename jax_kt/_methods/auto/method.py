"""The public class of the default method."""

from typing import Literal

import equinox as eqx
from jaxtyping import Array, Int, PRNGKeyArray

from ..._backend.arrays import round_up_to_bucket
from ..._backend.config import BackendConfig
from ..._summary.measure import Measure
from ..._summary.pool import Summary
from ..._summary.summary import SummaryConfig
from ..base import Method, Selection
from .config import AUTO_CONFIGS
from .pool import build_pool
from .selection import select_from_pool


class Auto(Method):
    """The least error for the time: kernel halving, then swaps that refine its result.

    The input is halved to a pool, and the swaps never raise the MMD to a corrected pool. The
    MMD to the input can exceed that of halving alone by up to twice the pool's own.

    Attributes:
        effort: "fast", "balanced" or "best". Each takes several times as long as the
            one before.
    """

    effort: Literal["fast", "balanced", "best"] = eqx.field(default="balanced", static=True)

    def __check_init__(self):
        if self.effort not in AUTO_CONFIGS:
            raise ValueError(f"effort must be one of {list(AUTO_CONFIGS)}, got {self.effort!r}.")

    def __call__(self, key: PRNGKeyArray, measure: Measure, size: int) -> Int[Array, " size"]:
        summary = Summary(measure, draw_count=len(measure))
        # A subclass's own `select_points` leads back here.
        return Auto.select_points(
            self, measure.backend, key=key, summary=summary, size=size
        ).indices

    def select_points(
        self, backend: BackendConfig, *, key: PRNGKeyArray, summary: Summary, size: int
    ) -> Selection:
        config = AUTO_CONFIGS[self.effort]
        capacity = self._get_capacity(size)
        pool = build_pool(backend, key=key, summary=summary, capacity=capacity, config=config)
        indices = select_from_pool(
            backend,
            key=key,
            pool=pool,
            size=size,
            capacity=capacity,
            draw_count=summary.draw_count,
            has_even_weights=summary.measure.has_even_weights,
            config=config,
        )
        return Selection(indices)

    @property
    def summary_config(self) -> SummaryConfig:
        return AUTO_CONFIGS[self.effort].summary

    @property
    def supports_constraints(self) -> bool:
        return True

    @property
    def is_linear_time(self) -> bool:
        return True

    def _get_capacity(self, size: int) -> int:
        """The largest size that shares its programs with `size`."""
        return round_up_to_bucket(size, finest=1)


class SharedAuto(Auto):
    """One set of programs for all `sizes` that are built in a single part.

    The smaller ones start from a random subset of the pool, and so have no guarantee.
    """

    sizes: tuple[int, ...] = eqx.field(default=(), static=True)

    def _get_capacity(self, size: int) -> int:
        max_single_part_size = AUTO_CONFIGS[self.effort].max_single_part_size
        single_part_sizes = [other for other in self.sizes if other <= max_single_part_size]
        return super()._get_capacity(max([size, *single_part_sizes]))
