"""Trains a model under a plan: all of its ranks in this process, or under a launcher one."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import isfinite, sqrt
from typing import Any

import numpy as np

from cuda_kernels import Backend
from cuda_kernels.transport import LocalTransport, RankWork, Transport
from mesh.checks import real_number, whole_number
from mesh.errors import InputError
from planner.runtime.agreement import require_same_batch, require_same_training
from planner.runtime.arrays import batch_arrays, parameter_values
from planner.runtime.assembly import Assembly, HostArray
from planner.runtime.hosting import deal_ranks, explaining_exhaustion, require_room
from planner.runtime.indices import IndexCheck
from planner.runtime.interpreter import Interpreter, StepRequest
from planner.runtime.job import Job, join
from planner.runtime.movement import place_of
from planner.runtime.overlap import OverlappingInterpreter
from planner.runtime.state import RankState, Update
from planner.runtime.tables import TableSettings
from strategy.graph import Shape
from strategy.lowering import lower
from strategy.plan import Plan
from strategy.sizing import resized

CACHED_PROGRAMS = 8
_LARGEST = 1e30  # of a hyperparameter, which kernels take in float32


class TrainingError(RuntimeError):
    """A step could not be made. The message says what state the weights are in."""


class _SizedProgram:
    """The plan's program for inputs of one shape, bound to each rank."""

    def __init__(self, plan: Plan, states: Mapping[int, RankState], transport: Transport) -> None:
        kind = Interpreter if isinstance(transport, LocalTransport) else OverlappingInterpreter
        self.graph, program = plan.graph, lower(plan)
        self.index_check = IndexCheck(plan.graph)
        self.interpreters = {
            rank: kind(plan.graph, program, index, rank, transport.backends[rank], states[rank])
            for index, stage in enumerate(program.stages)
            for rank in stage.mesh.process_ids
            if rank in states
        }


class Trainer:
    """Holds every rank's shards of a model, and runs the plan on batches of the planned size or smaller.

    `params` and batches are nestings of NumPy or CuPy arrays, named as when the model was traced. They are never
    changed. `backends` gives each rank its device, in place of `device`.

    Under a launcher it holds its own rank's shards. Every process makes the same calls with the same global batch,
    and gets the same results. `job=Job()` or `backends` keeps all ranks in this process even then.
    """

    def __init__(
        self,
        plan: Plan,
        params: Any,
        *,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        max_norm: float | None = 1.0,
        table_settings: TableSettings | None = None,
        seed: int = 0,
        device: str = "auto",
        backends: Mapping[int, Backend] | None = None,
        job: Job | None = None,
    ) -> None:
        if not isinstance(plan, Plan):
            raise InputError(f"Trainer needs a Plan, not {type(plan).__name__}. Make one with planner.plan.")
        self.plan, self.lr, self.seed = plan, lr, whole_number(seed, "The seed", 0)
        self.steps = 0
        self.gradient_norm: float | None = None  # of the last step, before clipping
        self._settings = (
            _checked_betas(betas),
            real_number(eps, "eps", 1 / _LARGEST, _LARGEST),
            real_number(weight_decay, "weight_decay", 0, _LARGEST),
            None if max_norm is None else real_number(max_norm, "max_norm, unless None,", 1 / _LARGEST, float("inf")),
        )
        self.table_settings = TableSettings() if table_settings is None else table_settings
        if not isinstance(self.table_settings, TableSettings):
            raise InputError(f"table_settings must be a planner.TableSettings, not {type(table_settings).__name__}.")
        values = parameter_values(plan.graph, params, self.seed)
        self.job = job or (join(device) if backends is None else Job())
        require_same_training(self.job, plan, values, (self.seed, *self._settings, self.table_settings))
        self.transport: Transport = self.job.transport or LocalTransport(
            deal_ranks(plan, device) if backends is None else _checked_backends(plan, backends)
        )
        backends = self.transport.backends
        require_room(plan, backends)
        self.states: dict[int, RankState] = {}
        self._programs: OrderedDict[tuple[Shape, ...], _SizedProgram] = OrderedDict()
        with explaining_exhaustion():
            for index, stage in enumerate(plan.stages):
                layouts = {weight: plan.stored(index, weight) for weight in stage.weights}
                for rank in filter(backends.__contains__, stage.mesh.process_ids):
                    place = place_of(stage.mesh, rank)
                    self.states[rank] = RankState(
                        plan.graph, layouts, place, backends[rank], values, plan.optimizer, self.table_settings
                    )
        planned = {name: plan.graph.tensors[index].shape for name, index in plan.graph.inputs.items()}
        self._index_weights = self._program_for(planned).index_check.sources(values)

    def __repr__(self) -> str:
        return f"Trainer({self.plan.graph.name!r}, {len(self.states)} ranks on {self.backend}, {self.steps} steps)"

    @property
    def backend(self) -> str:
        """Either "numpy" or "cupy"."""
        return next(iter(self.transport.backends.values())).name

    @property
    def lr(self) -> float:
        """The learning rate of the next step. Set it to follow a schedule."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = checked_lr(value)

    def step(self, batch: Any) -> float:
        """One update. Returns the batch's loss before it."""
        graph = self.plan.graph
        if not graph.trainable:
            raise InputError("This plan is forward-only, so it has nothing to train. Call forward(batch).")
        name = next(iter(graph.outputs))
        update = Update(self.plan.optimizer, self.steps + 1, self.lr, *self._settings)
        outputs, _, squared_norm = self._run(batch, [name], (), update)
        loss, self.gradient_norm = float(outputs[name].item()), sqrt(squared_norm)
        if not isfinite(squared_norm):
            raise TrainingError(
                f"Step {self.steps + 1} gave the gradient norm {self.gradient_norm} and the loss {loss:.6g}, so the "
                "weights were left as they were. Look for NaN or infinity in the batch, or lower the learning rate."
            )
        self.steps += 1
        return loss

    def forward(self, batch: Any) -> dict[str, HostArray]:
        """The outputs of a forward-only plan, by name."""
        if self.plan.graph.trainable:
            raise InputError(
                "This plan trains, and forward(batch) needs one for a graph with forward_only=True. "
                "For this plan's outputs without an update, call outputs_and_gradients(batch)."
            )
        return self._run(batch, self.plan.graph.outputs, (), None)[0]

    def outputs_and_gradients(self, batch: Any) -> tuple[dict[str, HostArray], dict[str, HostArray]]:
        """What the next step would compute, before clipping. It changes nothing."""
        return self._run(batch, self.plan.graph.outputs, self.plan.graph.trainable, None)[:2]

    def parameters(self) -> dict[str, HostArray]:
        """A copy of every weight, by dotted name: the master weight where it has one. Tied names share an array."""
        self._require_intact()
        plan, weights = self.plan, {}
        with explaining_exhaustion():
            for index in plan.graph.weights:
                weights[index] = Assembly(plan.graph.tensors[index])
                for rank in next(stage for stage in plan.stages if index in stage.weights).mesh.process_ids:
                    if rank in self.states:
                        self.states[rank].hand_over(index, weights[index])
            return self._by_name(weights)

    def _run(
        self, batch: Any, outputs: Iterable[str], gradients: Iterable[int], update: Update | None
    ) -> tuple[dict[str, HostArray], dict[str, HostArray], float]:
        """The named outputs, the gradients of the given weights, and the squared norm of all gradients."""
        self._require_intact()
        arrays = batch_arrays(self.plan.graph, batch)
        require_same_batch(self.job, arrays, update)
        program = self._program_for({name: tuple(array.shape) for name, array in arrays.items()})
        graph, seed = program.graph, (self.seed, self.steps)
        inputs = {index: arrays[name] for name, index in graph.inputs.items()}
        program.index_check(inputs | self._index_weights, seed)
        with explaining_exhaustion():
            request = StepRequest(
                inputs,
                seed,
                update,
                {name: Assembly(graph.tensors[graph.outputs[name].tensor]) for name in outputs},
                {index: Assembly(graph.tensors[index]) for index in gradients},
            )
            work = {rank: one.step(request) for rank, one in program.interpreters.items()}
            norms = self.transport.run(work or {self.job.rank: _idle()})
            squared_norm = self.job.add_up(np.array([norms.get(self.plan.devices.ranks[0], 0.0)])).item()
            results = {}
            for name, assembly in request.outputs.items():
                operand = graph.outputs[name]
                whole = self.job.add_up(assembly.whole())
                results[name] = whole.transpose(sum(operand.axes, ())).reshape(graph.shape_of(operand))
            return results, self._by_name(request.gradients), squared_norm

    def _by_name(self, weights: Mapping[int, Assembly]) -> dict[str, HostArray]:
        graph = self.plan.graph
        arrays = {i: self.job.add_up(weights[i].whole()).reshape(graph.tensors[i].shape) for i in sorted(weights)}
        return {name: arrays[index] for name, index in graph.parameters.items() if index in arrays}

    def _program_for(self, shapes: Mapping[str, Shape]) -> _SizedProgram:
        key = tuple(shapes[name] for name in self.plan.graph.inputs)
        if key not in self._programs:
            plan = replace(self.plan, graph=resized(self.plan.graph, shapes))
            self._programs[key] = _SizedProgram(plan, self.states, self.transport)
            if len(self._programs) > CACHED_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        return self._programs[key]

    def _require_intact(self) -> None:
        if any(state.updates_begun != self.steps for state in self.states.values()):
            raise TrainingError(
                f"Step {self.steps + 1} was interrupted during its update, so the ranks' weights may disagree. "
                "Make a new Trainer."
            )


def _idle() -> RankWork[float]:
    """The step of a rank that the plan leaves out."""
    yield from ()
    return 0.0


def checked_lr(lr: float) -> float:
    return real_number(lr, "The learning rate", 0, _LARGEST)


def _checked_betas(betas: Any) -> tuple[float, float]:
    if isinstance(betas, tuple | list) and len(betas) == 2:
        first, second = (real_number(beta, "Each of betas", 0, 1) for beta in betas)
        if max(first, second) < 1:
            return first, second
    raise InputError(f"betas must be two numbers from 0 to below 1, such as (0.9, 0.999), not {betas!r}.")


def _checked_backends(plan: Plan, backends: Mapping[int, Backend]) -> dict[int, Backend]:
    ranks = plan.devices.ranks
    if not isinstance(backends, Mapping) or not all(isinstance(backends.get(rank), Backend) for rank in ranks):
        raise InputError(f"backends must map each of the plan's ranks, {sorted(ranks)}, to a Backend.")
    if len({backends[rank].name for rank in ranks}) > 1:
        raise InputError("backends mixes NumPy and CUDA devices. Give every rank the same kind.")
    return {rank: backends[rank] for rank in ranks}
