"""The instructions that end a step: reduce the gradients, run the optimizer and hand out the new weights."""

from __future__ import annotations

from strategy.lowering.placement import Placements
from strategy.lowering.tables import lower_table_gradient
from strategy.lowering.writer import Writer
from strategy.plan import Plan
from strategy.program import Buffer, Gradient, Instruction, Optimize, Receive, Revise, Send, Store, Tag


def _revise_buffers(writer: Writer, plan: Plan, stage: int, placements: Placements) -> None:
    """The stage that computed a buffer's new value holds the buffer too, and sends it to the others that do."""
    graph = plan.graph
    for weight, new in graph.updates.items():
        layouts = {index: held[weight].weight for index, held in enumerate(placements.stored) if weight in held}
        if stage not in layouts:
            continue
        source = plan.stage_of_chunk(plan.chunk_of[graph.producers[new]])
        action = Gradient(weight) if stage == source else Receive(source, layouts[source], Tag(weight, source, stage))
        shard = writer.make(action, (), placements.sharding(weight, layouts[stage]), graph.tensors[weight].dtype)
        for peer in sorted(layouts.keys() - {stage}) if stage == source else ():
            writer.emit(Send(peer, layouts[peer], Tag(weight, stage, peer)), [shard])
        writer.emit(Revise(weight), [shard])


def lower_update(plan: Plan, stage: int, placements: Placements) -> list[Instruction]:
    graph, stored, contributors = plan.graph, placements.stored[stage], placements.gradient_stages
    writer = Writer(plan.stages[stage])
    if not graph.trainable:
        return []
    trained = tuple(
        sorted((tensor for tensor in stored if tensor in contributors), key=lambda one: graph.readers[one][0])
    )
    holders = {tensor: [index for index, held in enumerate(placements.stored) if tensor in held] for tensor in trained}
    states = {tensor: placements.sharding(tensor, stored[tensor].state) for tensor in trained}
    tables = tuple((tensor, states[tensor]) for tensor in trained if tensor in graph.analysis.tables)
    trained = tuple(tensor for tensor in trained if tensor not in graph.analysis.tables)

    own: dict[int, Buffer] = {}
    for tensor in reversed(trained):
        if stage in contributors[tensor]:
            sharding = states[tensor].laid_out(stored[tensor].gradient)
            total = writer.make(Gradient(tensor), (), sharding, graph.analysis.gradient_dtype(tensor))
            own[tensor] = writer.route(tensor, total, stored[tensor].state, background=True)
            for peer in holders[tensor]:
                if peer != stage:
                    writer.emit(
                        Send(peer, placements.stored[peer][tensor].state, Tag(tensor, stage, peer)), [own[tensor]]
                    )

    # Every copy of a tied weight adds the same terms in the same order, so the copies stay equal to the last bit.
    gradients = []
    for tensor in trained:
        dtype = graph.analysis.gradient_dtype(tensor)
        terms = [
            own[tensor]
            if peer == stage
            else writer.make(
                Receive(peer, placements.stored[peer][tensor].state, Tag(tensor, peer, stage)),
                (),
                states[tensor],
                dtype,
            )
            for peer in contributors[tensor]
        ]
        gradients.append(writer.add(terms))
    for table, _ in tables:
        gradients += lower_table_gradient(writer, plan, table, stage, placements)

    _revise_buffers(writer, plan, stage, placements)

    regathered = tuple(tensor for tensor in trained if stored[tensor].state != stored[tensor].weight)
    shards = [Buffer(states[tensor], graph.tensors[tensor].dtype) for tensor in regathered]
    counted = frozenset(tensor for tensor in holders if holders[tensor][0] == stage)
    writer.emit(Optimize(trained, regathered, counted, tables), gradients, shards)
    for tensor, shard in zip(regathered, shards, strict=True):
        writer.emit(Store(tensor), [writer.route(tensor, shard, stored[tensor].weight, background=True)])
    return writer.instructions
