"""Where a plan puts each op's operands and each weight, worked out once for all that look alike."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property

from strategy.layout import Layout
from strategy.plan import Plan
from strategy.program import Call, Reshard, Sharding
from strategy.routes import Move, MoveKind
from strategy.routine import EXCHANGE, Routine, Step
from strategy.rule import Choice, Port, effective, resting_port
from strategy.storage import StoredLayouts


class PlacedRoutine:
    """A routine under one choice: the sharding of each slot and the action of each step."""

    def __init__(self, routine: Routine, choice: Choice, batch_factor: int | None) -> None:
        rule = routine.rule
        self.routine = routine
        self.inputs = [rule.input_port(operand, choice) for operand in range(len(rule.inputs))]
        self.output = rule.output_port(choice)
        layouts = [rule.layout(slot.factors, choice) for slot in routine.slots]
        known = {routine.output: self.output.value, routine.output_gradient: self.output.gradient}
        known |= {operand: port.value for operand, port in enumerate(self.inputs)}
        if not routine.table_optimizer:
            known |= {slot: self.inputs[operand].gradient for operand, slot in routine.gradients.items()}
        self.shardings = [
            Sharding(
                tuple(rule.sizes[factor] for factor in slot.factors),
                known.get(index, layouts[index]),
                slot.factors.index(batch_factor) if batch_factor in slot.factors else None,
            )
            for index, slot in enumerate(routine.slots)
        ]
        self._factors = Sharding(rule.sizes, rule.layout(range(len(rule.sizes)), choice), batch_factor)
        self._exchange_axes = rule.exchange_axes(choice)
        self.forward = [(step, self._action(step)) for step in routine.forward]
        self.backward = [(step, self._action(step)) for step in routine.backward]

    def _action(self, step: Step) -> Call | Reshard | None:
        if step.kernel != EXCHANGE:
            return Call(self.routine, step, self._factors, self._exchange_axes)
        move = Move(MoveKind.ALL_REDUCE, self._exchange_axes)
        return Reshard(move, step.attributes["how"]) if move.axes else None


class Placements:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._routines: dict[Hashable, PlacedRoutine] = {}
        self.mesh_shapes = [tuple(stage.mesh.shape) for stage in plan.stages]

    def routine(self, node: int, stage: int, choice: Choice, batch_factor: int | None) -> PlacedRoutine:
        routine, mesh_shape = self._plan.graph.analysis.routines[node], self.mesh_shapes[stage]
        key = (routine, choice, mesh_shape, batch_factor)
        if key not in self._routines:
            self._routines[key] = PlacedRoutine(routine, effective(choice, mesh_shape), batch_factor)
        return self._routines[key]

    def resting(self, tensor: int, stage: int, choice: Choice) -> Port:
        return resting_port(effective(choice, self.mesh_shapes[stage]), len(self._plan.graph.tensors[tensor].factors))

    def sharding(self, tensor: int, layout: Layout) -> Sharding:
        graph = self._plan.graph
        batch = graph.analysis.batch.positions.get(tensor) if self._plan.micro_batches > 1 else None
        return Sharding(graph.tensors[tensor].factors, layout, batch)

    @cached_property
    def stored(self) -> list[dict[int, StoredLayouts]]:
        plan = self._plan
        return [
            {weight: plan.stored(index, weight) for weight in stage.weights} for index, stage in enumerate(plan.stages)
        ]

    @cached_property
    def gradient_stages(self) -> dict[int, list[int]]:
        """For each weight that takes a gradient, the stages that contribute to it."""
        plan = self._plan
        return {
            weight: sorted({plan.stage_of_chunk(plan.chunk_of[read.node]) for read in reads})
            for weight in plan.graph.trainable
            if (reads := plan.graph.analysis.gradient_reads(weight))
        }
