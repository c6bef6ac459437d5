"""A table of how the ops of a plan's most repeated layer are split."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from math import prod

from strategy.lowering.chunk import ChunkLowering
from strategy.lowering.placement import Placements
from strategy.plan import Plan
from strategy.program import Call, Reshard
from strategy.routes import Move, MoveKind
from strategy.rule import effective
from strategy.summary.factors import FactorNames
from strategy.summary.layers import layers_of
from strategy.summary.text import counted, table

_FEW_OPS = 12  # a model of no more ops is shown whole


def block_lines(plan: Plan, room: int) -> list[str]:
    """At most `room` lines, or none where there is nothing to split."""
    if not plan.choices:
        return []
    title, prefix, nodes = typical_block(plan)
    sheet = _Sheet(plan, plan.stage_of_node(nodes[0]))
    if not sheet.axes:
        return []
    with_ends = sheet.notable(sorted({*nodes, *_ends(plan)})) or nodes[:1]
    if len(lines := [title, *table(sheet.rows(with_ends[:room], prefix))]) <= room:
        return lines
    ops = sheet.notable(nodes) or nodes[:1]
    header, *rows = sheet.rows(ops[:room], prefix)
    for count in range(len(rows), 0, -1):
        rest = [f"and {counted(len(ops) - count, 'more op')}; see `plan.strategies`"] if count < len(ops) else []
        if len(lines := [title, *table([header, *rows[:count]]), *rest]) <= room:
            return lines
    return []


def block_rows(plan: Plan, prefix: str, nodes: Sequence[int], most: int) -> list[Sequence[str]]:
    """A header and the first so many notable ops of a typical block, or nothing where its mesh is one device."""
    sheet = _Sheet(plan, plan.stage_of_node(nodes[0]))
    return sheet.rows((sheet.notable(nodes) or nodes[:1])[:most], prefix) if sheet.axes else []


def typical_block(plan: Plan) -> tuple[str, str, list[int]]:
    """A title, the start that the ops' names share, and the ops."""
    graph = plan.graph
    layers = layers_of(graph)
    if len(layers) < 2 or len(plan.choices) <= _FEW_OPS:
        stage = Counter(map(plan.stage_of_node, graph.analysis.planned)).most_common(1)[0][0]
        nodes = [index for index in graph.analysis.planned if plan.stage_of_node(index) == stage]
        return f"What each mesh axis splits{f' on stage {stage}' if len(plan.stages) > 1 else ''}", "", nodes

    def look(index: int) -> Hashable:
        node, stage = graph.nodes[index], plan.stages[plan.stage_of_node(index)]
        storages = tuple(stage.weights.get(operand.tensor) for operand in node.inputs)
        return node.op, effective(plan.choices[index], stage.mesh.shape), stage.mesh.shape, storages

    alike: dict[Hashable, list[str]] = {}
    for name, nodes in layers.items():
        alike.setdefault(tuple(map(look, nodes)), []).append(name)
    names = max(alike.values(), key=len)
    name = names[len(names) // 2]
    title = f"What each mesh axis splits in {name} ({len(names)} of {len(layers)} layers are split like it)"
    return title, f"{name}.", layers[name]


def _ends(plan: Plan) -> set[int]:
    """The ops outside the layers, such as the embedding and the head."""
    return set(plan.choices).difference(*layers_of(plan.graph).values())


class _Sheet:
    """Rows for the ops of the stages whose mesh looks like that of `stage`."""

    def __init__(self, plan: Plan, stage: int) -> None:
        self._plan, self._mesh = plan, plan.stages[stage].mesh
        self._placements, self._names = Placements(plan), FactorNames(plan.graph)
        self._moves: dict[int, dict[int, list[Move]]] = {}
        self.axes = [axis for axis, size in enumerate(self._mesh.shape) if size > 1]

    def notable(self, nodes: Sequence[int]) -> list[int]:
        """Matrix products, readers of weights other than biases, and ops that move more than a scalar."""
        plan, kept = self._plan, []
        for index in nodes:
            routine, mesh = plan.graph.analysis.routines[index], plan.stages[plan.stage_of_node(index)].mesh
            if (mesh.shape, mesh.dim_names) != (self._mesh.shape, self._mesh.dim_names) or not routine.rule.sizes:
                continue
            if routine.heavy or (routine.op != "add" and self._storage(index)) or self._collectives(index):
                kept.append(index)
        return kept

    def rows(self, nodes: Sequence[int], prefix: str) -> list[Sequence[str]]:
        plan, names = self._plan, self._names
        alike: dict[tuple[str, ...], list[int]] = {}
        for axis in self.axes:
            alike.setdefault(tuple(names.describe(one, plan.choices[one][axis]) for one in nodes), []).append(axis)
        columns = [
            ["op", *(plan.graph.nodes[index].name.removeprefix(prefix) for index in nodes)],
            *(
                [f"{self._named(axes)} ({prod(self._mesh.shape[axis] for axis in axes):,})", *words]
                for words, axes in alike.items()
            ),
            ["weight", *map(self._storage, nodes)],
            ["forward collectives", *(self._collectives(one) or self._afterwards(one, nodes) for one in nodes)],
        ]
        return list(zip(*columns, strict=True))

    def _named(self, axes: Sequence[int]) -> str:
        return ", ".join(self._mesh.dim_names[axis] for axis in axes)

    def _storage(self, index: int) -> str:
        """The ZeRO level that has an effect, for each weight that the op reads."""
        plan, stage, levels = self._plan, self._plan.stage_of_node(index), []
        for tensor, _ in plan.graph.nodes[index].inputs:
            if tensor in plan.graph.weights:
                use, weight, gradient, state = plan.stored(stage, tensor)
                if tensor not in plan.graph.trainable:
                    levels.append("ZeRO-3" if weight != use.value else "frozen")
                    continue
                if tensor in plan.graph.table_optimizers:
                    levels.append(plan.graph.table_optimizers[tensor])
                    continue
                level = 3 if weight != use.value else 2 if gradient != use.gradient else int(state != use.value)
                levels.append(f"ZeRO-{level}{' hybrid' if level > 1 and gradient.splits != state.splits else ''}")
        return ", ".join(dict.fromkeys(levels))

    def _afterwards(self, index: int, shown: Sequence[int]) -> str:
        """What follows an embedding, whose reader is in a layer other than the one shown."""
        plan, node = self._plan, self._plan.graph.nodes[index]
        reader = next((read.node for read in plan.graph.readers[node.output]), index)
        if node.op != "embedding" or reader in shown or plan.chunk_of[reader] != plan.chunk_of[index]:
            return ""
        return f"then {moves}" if (moves := self._collectives(reader)) else ""

    def _collectives(self, index: int) -> str:
        """Those that the program runs for the op's operands or inside it. ZeRO's own gathers are left out."""
        chunk = self._plan.chunk_of[index]
        if chunk not in self._moves:
            instructions = ChunkLowering(self._plan, chunk, self._placements).forward()
            while instructions and not isinstance(instructions[-1].action, Call):
                instructions.pop()  # these hand tensors to later stages
            self._moves[chunk] = {}
            for action, _, _, node in instructions:
                if isinstance(action, Reshard) and not (action.background or action.move.kind.is_local):
                    self._moves[chunk].setdefault(node, []).append(action.move)
        moves = Counter(self._moves[chunk].get(index, ()))
        rule, choice = self._plan.graph.analysis.routines[index].rule, self._plan.choices[index]
        if rule.joint and (axes := rule.exchange_axes(effective(choice, self._mesh.shape))):
            moves[Move(MoveKind.ALL_TO_ALL, axes)] += 2  # inside the op's kernel call: out and back
        return ", ".join(
            f"{f'{count} x ' if count > 1 else ''}{kind.replace('_', '-')} ({self._named(axes)})"
            for (kind, axes), count in moves.items()
        )
