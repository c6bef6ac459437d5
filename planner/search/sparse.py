"""What each way of storing a table with a sparse gradient costs, given how its look-ups split it."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from planner.cost.tables import ID_BYTES, list_bytes, summing_seconds, update_seconds
from planner.search.columns import Columns, Floats, masks_where, split_masks
from planner.search.menus import PARTIAL, REPLICATED, Side, states_of
from planner.search.weights import STORAGES
from strategy.graph import DType, Graph, Shape, widened
from strategy.routes import MoveKind
from strategy.tables import TABLE_MOMENTS, row_factors


class TableUse(NamedTuple):
    factors: Shape
    row_factors: int
    dtype: DType
    optimizer: str
    lookups: tuple[tuple[int, bool], ...]  # the ids that each takes, and whether micro-batches divide them

    @staticmethod
    def of(graph: Graph, table: int) -> TableUse:
        tensor, analysis = graph.tensors[table], graph.analysis
        lookups = tuple(
            (graph.tensors[graph.nodes[node].inputs[1].tensor].size, node in analysis.batch.factors)
            for node, _ in analysis.gradient_reads(table)
        )
        return TableUse(tensor.factors, row_factors(graph, table), tensor.dtype, analysis.tables[table], lookups)


def table_prices(columns: Columns, table: TableUse, side: Side) -> tuple[Floats, Floats]:
    """Seconds for each micro-batch and bytes, as [choice of the side, storage, column].

    Any ZeRO level stands for splitting the rows over the axes that would hold replicas. The look-up then takes all the
    ids along those axes and its results are added up, as `strategy.tables.with_tables_at_rest` arranges.
    """
    states, dtype, count = states_of(side), table.dtype, table.row_factors
    shards = columns.shards(table.factors, None, split_masks(states[..., 0], len(table.factors)))
    width = shards[count:].prod(axis=0)
    replicas = masks_where(states[..., 0] == REPLICATED) * bool(count)
    by_ids = masks_where(states[..., 1] == PARTIAL)
    each = [size / columns.micro_batches if is_batched else size for size, is_batched in table.lookups]
    tokens = sum(each) * columns.micro_batches
    results = [ids * width * dtype.itemsize for ids in each]

    collecting = sum(
        columns.collective(MoveKind.ALL_GATHER, size, by_ids)
        + columns.streaming(2 * size)
        + columns.streaming(2 * ids * ID_BYTES)
        for ids, size in zip(each, results, strict=True)
    )
    summing = columns.priced(partial(summing_seconds, tokens=tokens, width=width, dtype=dtype))
    lists = list_bytes(tokens, width, dtype) + list_bytes(tokens, width, widened(dtype)) + tokens * ID_BYTES
    element_bytes = dtype.itemsize + (TABLE_MOMENTS + (widened(dtype) != dtype)) * widened(dtype).itemsize
    times, sizes = [], []
    for level, replicated in STORAGES:
        spread = (replicas & ~sum(1 << axis for axis in replicated)) * bool(level)
        rows = np.ceil(shards[:1].prod(axis=0) / columns.ranks[spread]) * shards[1:count].prod(axis=0) if count else 1
        share = rows / prod(table.factors[:count])
        seconds = collecting
        for size in results:
            own = size / columns.ranks[by_ids]
            made = own * columns.ranks[spread & by_ids]
            seconds = seconds + columns.streaming(2 * made) - columns.streaming(2 * own)
            seconds = seconds + columns.collective(MoveKind.REDUCE_SCATTER, made, spread & by_ids)
            seconds = seconds + columns.collective(MoveKind.ALL_REDUCE, own, spread & ~by_ids)
        shard = {"tokens": tokens, "rows": rows, "share": share, "width": width, "dtype": dtype}
        updating = columns.priced(partial(update_seconds, optimizer=table.optimizer, **shard))
        times.append(seconds + (summing + updating) * columns.step_share)
        sizes.append(rows * width * element_bytes + lists)
    return np.stack(times, axis=1), np.stack(sizes, axis=1)


def agreement_penalty(columns: Columns, use: Side, reader: Side) -> Floats:
    """[choice, choice, column]: zero where a look-up takes the table as it lies, and gathers no more than is priced."""
    ours, theirs = states_of(use)[:, None], states_of(reader)
    agrees = (ours[..., 0] == theirs[..., 0]) & ((ours[..., 1] == PARTIAL) | (theirs[..., 1] != PARTIAL))
    return np.where(agrees.all(axis=-1), 0.0, np.inf)[..., None] + np.zeros(len(columns))
