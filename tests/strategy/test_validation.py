from dataclasses import replace

import numpy as np
import pytest

from mesh import InputError, ProcessMesh
from planner.frontend.tracing import trace
from strategy import Layout, Schedule
from strategy.graph import Operand
from strategy.plan import Chunk
from strategy.recompute import Block
from strategy.storage import Storage
from strategy.unsharded import unsharded_plan
from strategy.validation import validate
from support.small_plans import decoder_graph, mlp_arrays, mlp_loss, mlp_plan, with_figures

PLAN = mlp_plan()
GRAPH = PLAN.graph
UP, DOWN, HIDDEN = GRAPH.parameters["up"], GRAPH.parameters["down"], GRAPH.nodes[1].output
PARTIAL, WHOLE, BY_ROWS = Layout(((), ()), (0,)), Layout(((), ())), Layout(((0,), ()))


def changed(items, index, **changes):
    item = items[index]._replace(**changes) if isinstance(items[index], tuple) else replace(items[index], **changes)
    return (*items[:index], item, *items[index + 1 :])


def graph(**changes):
    return replace(PLAN, graph=replace(GRAPH, **changes))


def node(index, **changes):
    return graph(nodes=changed(GRAPH.nodes, index, **changes))


def stage(index, **changes):
    return replace(PLAN, stages=changed(PLAN.stages, index, **changes))


def chunk(index, **changes):
    return replace(PLAN, chunks=changed(PLAN.chunks, index, **changes))


def four_chunks(**changes):
    blocks = [Block(0, 1), Block(1, 2), Block(2, 3), Block(3, len(GRAPH.nodes))]
    return replace(PLAN, chunks=tuple(Chunk((block,)) for block in blocks), **changes)


FAULTS = [
    (graph(tensors=changed(GRAPH.tensors, UP, dims=((0,), (12,)))), "up has the factors"),
    (graph(tensors=changed(GRAPH.tensors, UP, dims=((2**40,), (2**40,)))), "up has the factors"),
    (graph(tensors=changed(GRAPH.tensors, UP, dims=((1,),) * 65)), "more than 64"),
    (graph(tensors=changed(GRAPH.tensors, UP, dims=((7,), (12,)))), "up cannot make the shape"),
    (graph(tensors=changed(GRAPH.tensors, UP, dtype=np.dtype(object))), "dtype object"),
    (graph(parameters={"up": UP, "down": -1}), "refers to tensor -1"),
    (graph(parameters={"up": UP}), "down must be one of"),
    (graph(constants={index: np.zeros(3) for index in GRAPH.constants}), "must be a float64 array"),
    (graph(trainable=frozenset({HIDDEN})), "not a float parameter"),
    (graph(outputs={}), "no outputs"),
    (graph(outputs={"hidden": Operand(HIDDEN, ((0,), (1,)))}), "must be a float scalar"),
    (graph(batch_axes={UP: 0}), "is no input's"),
    (node(1, op="relo"), "Did you mean 'relu'"),
    (node(1, name="up"), "'up' is repeated"),
    (node(1, op="add"), "1 operands"),
    (node(1, inputs=(Operand(HIDDEN, ((0,), (1,))),)), "does not exist by then"),
    (node(1, inputs=(Operand(GRAPH.nodes[0].output, ((0,), (0,))),)), "must view each"),
    (node(1, attributes=(("rate", 0.5),)), r"relu takes \[\]"),
    (node(1, op="dropout", attributes=(("rate", 1.5),)), "rate=1.5"),
    (node(1, op="slice", attributes=(("axis", 1), ("start", 1), ("step", 1))), "relu cannot make the shape"),
    (node(0, attributes=(("subscripts", "ab,bb->ab"),)), "subscripts="),
    (replace(PLAN, optimizer="adam"), "Did you mean 'adamw'"),
    (replace(PLAN, stages=()), "one or more stages"),
    (stage(1, mesh=ProcessMesh([2], [4, 8])), "ranks 0 to 7, not 8"),
    (stage(1, mesh=ProcessMesh([2], [4, 3])), "Rank 3 is repeated"),
    (replace(PLAN, chunks=PLAN.chunks[:1]), "cover 2 of"),
    (chunk(0, blocks=()), "no blocks"),
    (chunk(0, blocks=(Block(0, 1),)), "one from 1 is due"),
    (chunk(0, blocks=(Block(0, 2, "full"),)), "strategy.Recompute"),
    (replace(PLAN, schedule="1f1b"), "strategy.Schedule"),
    (replace(PLAN, micro_batches=0), "number of micro-batches"),
    (replace(PLAN, micro_batches=2**40), "number of micro-batches"),
    (replace(PLAN, chunks=(Chunk((Block(0, len(GRAPH.nodes)),)),)), "dealt evenly"),
    (four_chunks(), "need the interleaved schedule"),
    (four_chunks(schedule=Schedule.INTERLEAVED, micro_batches=3), "multiple of 2"),
    (replace(PLAN, choices={}), "no choice for up"),
    (replace(PLAN, choices={**PLAN.choices, 99: (0,)}), "choice for op 99"),
    (replace(PLAN, choices={**PLAN.choices, 0: (0,)}), "each of 2 mesh axes"),
    (replace(PLAN, choices={**PLAN.choices, 1: (0, -3)}), "of relu is not allowed"),
    (stage(0, weights={}), "No stage holds the weight up"),
    (stage(0, weights={HIDDEN: Storage((0, 1))}), "not a weight"),
    (stage(0, weights={UP: Storage((0, 2))}), "the weight up is not allowed"),
    (stage(0, weights={UP: Storage((0, 1), 4)}), "ZeRO level of up"),
    (stage(0, weights={UP: Storage((0, 1), 2, (2,))}), "mesh lacks"),
    (
        replace(PLAN, stages=changed(stage(0, weights={}).stages, 1, weights=dict.fromkeys((UP, DOWN), Storage((0,))))),
        "Stage 0 reads the weight up",
    ),
    (stage(1, routes={(99, PARTIAL, WHOLE): (WHOLE,)}), "route for tensor 99"),
    (stage(1, routes={(HIDDEN, PARTIAL, BY_ROWS): (WHOLE,)}), "ends at"),
    (stage(1, routes={(HIDDEN, BY_ROWS, PARTIAL): (PARTIAL,)}), "no single move"),
    (stage(1, routes={(HIDDEN, PARTIAL, WHOLE): (Layout(((1,), ())), WHOLE)}), "does not suit it"),
    (chunk(0, sends={}), "needs a send of relu"),
    (chunk(1, receives={}), "needs a receive of relu"),
    (chunk(1, sends={HIDDEN: (0,)}), "cannot use"),
    (chunk(1, hubs={HIDDEN: (0, 0)}), "the hub of relu needs one entry"),
    (with_figures(PLAN, [20]), "predicted for 1 stages"),
    (replace(PLAN, prediction=with_figures(PLAN).prediction._replace(step_seconds=np.nan)), "predicted step time"),
    (replace(PLAN, prediction=with_figures(PLAN).prediction._replace(step_seconds=1e-320)), "from 1e-30"),
]


@pytest.mark.parametrize(("plan", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_each_fault_is_named(plan, cause):
    with pytest.raises(InputError, match=cause):
        validate(plan)


def test_micro_batches_need_rows_that_stay_apart():
    def normalised(params, batch):
        return np.log(mlp_loss(params, batch))

    plan = unsharded_plan(trace(normalised, *mlp_arrays()))
    validate(plan)
    with pytest.raises(InputError, match="2 micro-batches, but log is not linear"):
        validate(replace(plan, micro_batches=2))


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3", "mixtral"])
@pytest.mark.parametrize(
    "job", [{}, {"forward_only": True}, {"lora_rank": 2}, {"padded": True}, {"batch": 1, "seq": 1}]
)
def test_traced_decoders_are_valid(family, job):
    assert validate(unsharded_plan(decoder_graph(family, **job))) is None
