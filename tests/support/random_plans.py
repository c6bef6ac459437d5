"""Draws plans from everything that the runtime accepts, which is far more than a search would return."""

from dataclasses import replace
from itertools import pairwise
from math import prod

from mesh import Cluster, ProcessMesh
from strategy.layout import Layout
from strategy.lowering import lower
from strategy.plan import Chunk, Plan, StagePlan
from strategy.recompute import Block, Recompute
from strategy.routes import plain_route
from strategy.rule import UNUSED, Rule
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


def with_entries_in_turn(plan, turn):
    """Gives one real mesh axis of each node to the next entry of its rule, so that a few turns try them all."""
    choices = {}
    for node, choice in plan.choices.items():
        entries = plan.graph.analysis.routines[node].rule.entries
        shape = list(plan.stages[plan.stage_of_chunk(plan.chunk_of[node])].mesh.shape)
        axis = shape.index(max(shape))
        choices[node] = (*choice[:axis], entries[(node + turn) % len(entries)], *choice[axis + 1 :])
    return replace(plan, choices=choices)


class _Detours(dict):
    """Routes that are made up when they are first asked for."""

    def __init__(self, mesh_shape, rng):
        self.axes, self.rng = [axis for axis, size in enumerate(mesh_shape) if size > 1], rng

    def get(self, key):
        _, source, target = key
        stop = Layout.replicated(len(source.splits))
        for axis in self.rng.sample(self.axes, len(self.axes)) if source.splits else ():
            stop = stop.split(self.rng.randrange(len(source.splits)), (axis,))
        is_detour = self.rng.random() < 0.3 and stop not in (source, target)
        return self.setdefault(key, plain_route(source, stop) + plain_route(stop, target) if is_detour else None)


def with_detours(plan, rng):
    """Sends some tensors through a layout that nothing reads, as a searched route may."""
    stages = [replace(stage, routes=_Detours(stage.mesh.shape, rng)) for stage in plan.stages]
    lower(replace(plan, stages=tuple(stages)))
    found = ({key: route for key, route in stage.routes.items() if route} for stage in stages)
    return replace(plan, stages=tuple(replace(one, routes=routes) for one, routes in zip(stages, found, strict=True)))


def plan_by_size(graph, *splits, cuts=(), micro_batches=1, zero=0, recompute=Recompute.NONE, optimizer="adamw"):
    """A plan made by hand. Each split (size, parts) is a mesh axis that goes to a factor of that size, if there is one.

    A stage begins at each node in `cuts`.
    """
    shape = [parts for _, parts in splits] or [1]
    size, analysis = prod(shape), graph.analysis

    def choose(rule):
        found = [[one for one in rule.splittable if rule.sizes[one] == wanted] for wanted, _ in splits]
        return tuple(factors[0] if factors else UNUSED for factors in found or [[]])

    def resting(tensors):
        return {tensor: choose(Rule.identity(graph.tensors[tensor].factors)) for tensor in sorted(tensors)}

    stages, chunks = [], []
    for index, (start, stop) in enumerate(pairwise([0, *cuts, len(graph.nodes)])):
        nodes = [graph.nodes[node] for node in analysis.planned if start <= node < stop]
        read = {operand.tensor for node in nodes for operand in node.inputs} - analysis.derived
        made = {node.output for node in nodes}
        leaving = {tensor for tensor in made if any(one.node >= stop for one in graph.readers[tensor])}
        held = {weight for weight in graph.weights if weight in read or not (index or graph.readers[weight])}
        weights = {weight: Storage(choice, zero) for weight, choice in resting(held).items()}
        stages.append(StagePlan(ProcessMesh(shape, range(index * size, (index + 1) * size)), weights))
        chunks.append(Chunk((Block(start, stop, recompute),), {}, resting(leaving), resting(read - made - held)))
    choices = {node: choose(analysis.routines[node].rule) for node in analysis.planned}
    cluster = Cluster(f"{size * len(stages)}xh100")
    return Plan(graph, cluster, tuple(stages), tuple(chunks), choices, micro_batches, optimizer=optimizer)
