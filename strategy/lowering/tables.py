"""The sparse gradient of a table: the ids of all its look-ups in a step, and the gradient of each one's row.

Every rank that holds a part of the table gets all the ids, and its own columns of all the rows. So sizes follow from
shapes alone, and the lists travel as any other buffer does.
"""

from __future__ import annotations

import numpy as np

from strategy.graph import DType
from strategy.layout import Layout
from strategy.lowering.placement import Placements
from strategy.lowering.writer import Writer
from strategy.plan import Plan
from strategy.program import Buffer, Collected, Receive, Send, Sharding, SumRepeats, Tag
from strategy.tables import row_factors


def step_tokens(plan: Plan, table: int, stage: int) -> int:
    """How many ids a stage's look-ups in a table take in one step."""
    graph, total = plan.graph, 0
    for node, _ in graph.analysis.gradient_reads(table):
        if plan.stage_of_node(node) == stage:
            repeats = 1 if node in graph.analysis.batch.factors else plan.micro_batches
            total += repeats * graph.tensors[graph.nodes[node].inputs[1].tensor].size
    return total


def rows_layout(plan: Plan, table: int, stage: int, id_factors: int) -> Layout:
    """Of a row for each id: whole along the ids, and split across as the stage splits the table."""
    return Layout(((),) * id_factors + plan.stored(stage, table).state.splits[row_factors(plan.graph, table) :])


def lower_table_gradient(writer: Writer, plan: Plan, table: int, stage: int, placements: Placements) -> list[Buffer]:
    """Emits what ends in the sorted ids and the summed rows. Every stage that holds the table takes the same terms."""
    graph, tensor = plan.graph, plan.graph.tensors[table]
    width = tensor.factors[row_factors(graph, table) :]
    tokens = {peer: step_tokens(plan, table, peer) for peer in placements.gradient_stages[table]}

    def layouts(holder: int) -> tuple[Layout, Layout]:
        return Layout.replicated(1), rows_layout(plan, table, holder, 1)

    def lists(count: int, dtype: DType) -> list[Buffer]:
        ids, rows = layouts(stage)
        return [Buffer(Sharding((count,), ids), np.dtype(np.int64)), Buffer(Sharding((count, *width), rows), dtype)]

    def tag(part: int, source: int, target: int) -> Tag:
        return Tag((table, ~table)[part], source, target)

    terms = {peer: lists(count, tensor.dtype) for peer, count in tokens.items()}
    if stage in terms:
        writer.emit(Collected(table), (), terms[stage])
        for peer, held in enumerate(placements.stored):
            for part, layout in enumerate(layouts(peer)) if table in held and peer != stage else ():
                writer.emit(Send(peer, layout, tag(part, stage, peer)), [terms[stage][part]])
    for peer in (peer for peer in terms if peer != stage):
        for part, layout in enumerate(layouts(peer)):
            writer.emit(Receive(peer, layout, tag(part, peer, stage)), (), [terms[peer][part]])
    summed = lists(sum(tokens.values()), graph.analysis.gradient_dtype(table))

    writer.emit(SumRepeats(table), [buffer for term in terms.values() for buffer in term], summed)
    return summed
