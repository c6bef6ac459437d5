"""Draws plans from everything that the runtime accepts, which is far more than a search would return."""

from itertools import pairwise
from math import prod

from mesh import Cluster, ProcessMesh
from strategy.plan import Chunk, Plan, StagePlan
from strategy.recompute import Block, Recompute
from strategy.rule import Rule
from strategy.schedule import Schedule
from strategy.storage import Storage

MESH_SHAPES = [(1,), (2,), (3,), (4,), (5,), (2, 2), (2, 3), (3, 2), (1, 3), (2, 2, 2), (2, 1, 3)]


def random_plan(graph, rng, stages=1, mesh_shapes=MESH_SHAPES, optimizer="adamw"):
    """`rng` is a `random.Random`."""
    analysis = graph.analysis
    can_accumulate = analysis.batching.obstacle is None
    stages = min(stages, len(graph.nodes))
    schedule = rng.choice(list(Schedule))
    micro_batches = rng.randint(1, 4) if can_accumulate else 1
    chunk_count = stages
    if schedule is Schedule.INTERLEAVED and can_accumulate and 1 < stages <= len(graph.nodes) // 2:
        chunk_count, micro_batches = 2 * stages, stages * rng.randint(1, 2)
    elif schedule is Schedule.INTERLEAVED:
        schedule = Schedule.ONE_F_ONE_B

    shapes = [rng.choice(mesh_shapes) for _ in range(stages)]
    ranks = list(range(sum(map(prod, shapes))))
    rng.shuffle(ranks)
    dealt = iter(ranks)
    meshes = [ProcessMesh(shape, [next(dealt) for _ in range(prod(shape))]) for shape in shapes]

    def draw(rule, stage):
        return tuple(rng.choice(rule.entries) for _ in shapes[stage])

    def resting(tensor, stage):
        return draw(Rule.identity(graph.tensors[tensor].factors), stage)

    def on_the_wire(tensor, stage):
        return tuple(max(entry, -1) for entry in resting(tensor, stage))

    def ranges(start, stop, count):
        cuts = [start, *sorted(rng.sample(range(start + 1, stop), min(count, stop - start) - 1)), stop]
        return [range(*pair) for pair in pairwise(cuts)]

    chunks, choices, weights = [], {}, [{} for _ in shapes]
    for index, nodes in enumerate(ranges(0, len(graph.nodes), chunk_count)):
        stage = index % stages
        planned = [node for node in analysis.planned if node in nodes]
        choices |= {node: draw(analysis.routines[node].rule, stage) for node in planned}
        read = {operand.tensor for node in planned for operand in graph.nodes[node].inputs} - analysis.derived
        made = {graph.nodes[node].output for node in planned}
        for weight in sorted(read & graph.weights):
            replicated = tuple(axis for axis in range(len(shapes[stage])) if rng.random() < 0.3)
            weights[stage][weight] = Storage(resting(weight, stage), rng.randint(0, 3), replicated)
        read -= graph.weights
        leaving = [tensor for tensor in sorted(made) if any(one.node not in nodes for one in graph.readers[tensor])]
        blocks = [Block(one.start, one.stop, rng.choice(list(Recompute))) for one in ranges(nodes.start, nodes.stop, 3)]
        hubs = {tensor: resting(tensor, stage) for tensor in sorted(read) if rng.random() < 0.3}
        sends = {tensor: on_the_wire(tensor, stage) for tensor in leaving}
        receives = {tensor: on_the_wire(tensor, stage) for tensor in sorted(read - made)}
        chunks.append(Chunk(tuple(blocks), hubs, sends, receives))
    for weight in sorted(graph.weights.difference(*weights)):
        weights[0][weight] = Storage(resting(weight, 0))
    plans = tuple(StagePlan(mesh, held) for mesh, held in zip(meshes, weights, strict=True))
    cluster = Cluster(f"{len(ranks)}xh100")
    return Plan(graph, cluster, plans, tuple(chunks), choices, micro_batches, schedule, optimizer)
