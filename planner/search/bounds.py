"""Lower bounds on a stage's time under its memory limit, for every run of blocks and amount of recomputation.

Memory is priced: the least of seconds + price x (bytes - limit) is a bound at any price, and the best price is taken.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from planner.search.columns import Floats, Ints
from planner.search.policy import Policy
from planner.search.screen import MODES, Screen
from planner.search.space import Arrangement, Pipeline
from strategy.recompute import Recompute
from strategy.schedule import Schedule

# In a stage's time for a device's memory. At the last price time counts for nothing, which shows what cannot fit.
COARSE_PRICES = np.array([0, 0.012, 0.04, 0.12, 0.4, 1.2, 4, 40, 1e4])
FINE_PRICES = np.array([0, *np.geomspace(0.004, 4, 44), 12, 40, 1e4])
_HOPELESS = 100  # times the stage's usual time


class Spans(NamedTuple):
    """Runs of blocks, each on a stage."""

    stages: Ints
    starts: Ints
    lengths: Ints


def recompute_modes(length: int, effort: int) -> list[Recompute]:
    """The first `length` steps of effort make one more block selective, and the next `length` one more full."""
    return [MODES[(effort > at) + (effort > length + at)] for at in range(length)]


class PricedBlocks:
    """The blocks' least costs at every price, with few and with many micro-batches in flight."""

    def __init__(self, screen: Screen, seconds: Floats, policy: Policy, prices: Floats) -> None:
        self.screen, self.seconds, self.policy = screen, seconds, policy
        columns, counts = screen.columns, screen.problem.blocks.counts
        usual = counts @ np.where(np.isfinite(seconds), seconds, 0) / columns.stages
        self.usual_seconds = np.maximum(usual, 1e-9)
        self.prices = (self.usual_seconds / columns.usable_bytes)[:, None] * prices
        is_gpipe = screen.problem.constraints.schedule is Schedule.GPIPE
        self.most_in_flight = np.maximum(
            2, np.minimum(columns.micro_batches, np.inf if is_gpipe else 1.5 * columns.stages)
        )
        self.scratch = screen.scratch()
        self.costs: dict[int, Floats] = {}  # by column: [kind, mode, few or many in flight, price]

    def has(self, arrangement: Arrangement) -> bool:
        return self.costs.keys() >= set(self.screen.columns_of(arrangement).tolist())

    def add(self, arrangements: Sequence[Arrangement]) -> None:
        wanted = {column for one in arrangements for column in self.screen.columns_of(one).tolist()}
        columns = np.array(sorted(wanted - self.costs.keys()))
        prices = np.tile(self.prices[columns], 2).astype(np.float32)
        in_flight = np.repeat(
            np.stack([np.ones(len(columns)), self.most_in_flight[columns]], axis=1), self.prices.shape[1], axis=1
        )
        modes = MODES if self.screen.problem.is_training else MODES[:1]
        costs = self.screen.least_costs(columns, prices, in_flight, [self.policy], modes)
        costs = np.minimum(costs, 1e9 * self.usual_seconds[columns, None])  # finite, so that sums can be subtracted
        shaped = np.broadcast_to(costs, (len(costs), len(MODES), *costs.shape[2:]))
        for at, column in enumerate(columns.tolist()):
            self.costs[column] = shaped[:, :, at].reshape(*shaped.shape[:2], 2, -1)


def reserve_bytes(scratch: Floats, held: Floats) -> Floats:
    """[..., kind, mode]: a block's working memory, which includes what recomputation brings back."""
    return np.asarray(scratch[..., None] + np.maximum(held[..., :1] - held, 0))


class StageBounds:
    def __init__(self, priced: PricedBlocks, arrangement: Arrangement, pipeline: Pipeline) -> None:
        blocks, columns = priced.screen.problem.blocks, priced.screen.columns_of(arrangement)
        few, many = np.moveaxis(np.array([priced.costs[column] for column in columns.tolist()]), 3, 0)
        # A block's least cost is concave in the number in flight, so the chord between two numbers is below it.
        slope = (many - few) / (priced.most_in_flight[columns] - 1).reshape(-1, 1, 1, 1)
        in_flight = np.repeat(np.reshape(pipeline.in_flight(arrangement), (-1, 1)), len(blocks.examples), axis=1)
        if pipeline.virtual_stages > 1:
            in_flight[:, blocks.kinds[-1]] = 1
        costs = few + slope * (in_flight - 1)[..., None, None]  # [stage, kind, mode, price]
        self._sums = np.zeros((len(columns), len(blocks) + 1, *costs.shape[2:]))
        np.cumsum(costs[:, blocks.kinds], axis=1, out=self._sums[:, 1:])
        self._prices, self._usual = priced.prices[columns], priced.usual_seconds[columns]
        self._reserves = reserve_bytes(priced.scratch[:, columns].T, slope[..., -1] / self._prices[:, -1:, None])
        self._blocks = blocks
        self.usable_bytes = priced.screen.columns.usable_bytes[columns]

    def of(self, spans: Spans, efforts: Ints) -> tuple[Floats, Floats, Floats]:
        """[span, effort]: the bound in seconds, the bytes left for the blocks' choices, and the least bytes needed."""
        stage, start, length = (array[:, None] for array in spans)
        is_full = (efforts > length).astype(np.int64)
        raised = np.minimum(efforts - is_full * length, length)
        middle, sums = start + raised, self._sums
        costs = sums[stage, middle, is_full + 1] - sums[stage, start, is_full + 1]
        costs += sums[stage, start + length, is_full] - sums[stage, middle, is_full]
        is_present = self._blocks.kind_counts(spans.starts, spans.starts + spans.lengths) > 0
        reserves = (self._reserves[spans.stages] * is_present[..., None]).max(axis=1)
        reserve = np.take_along_axis(reserves, is_full + (raised > 0), axis=1)
        limits = self.usable_bytes[stage] - reserve
        bounds = reduce(np.maximum, np.moveaxis(costs - self._prices[stage] * limits[..., None], -1, 0))
        least_bytes = costs[..., -1] / self._prices[stage, -1] + reserve
        return np.where(bounds > _HOPELESS * self._usual[stage] + costs[..., 0], np.inf, bounds), limits, least_bytes
