"""Trains a model under a plan, with all of the plan's ranks in this process."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cuda_kernels import Backend, cuda_device_count, open_backend
from cuda_kernels.transport import LocalTransport
from planner.runtime.interpreter import Interpreter, Piece, StepRequest, StepResult
from planner.runtime.movement import place_of, slices
from planner.runtime.state import RankState, Update
from strategy.graph import Tensor, is_float, widened
from strategy.lowering import lower
from strategy.plan import Plan

HostArray = np.ndarray[Any, Any]


class Trainer:
    def __init__(
        self,
        plan: Plan,
        params: Mapping[str, Any],
        *,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        max_norm: float | None = 1.0,
        seed: int = 0,
        backends: Mapping[int, Backend] | None = None,
    ) -> None:
        self.plan, self.seed, self.steps = plan, seed, 0
        self._settings = (lr, betas, eps, weight_decay, max_norm)
        graph, program = plan.graph, lower(plan)
        if backends is None:
            count = cuda_device_count()
            backends = {
                rank: open_backend("cuda", order % count) if count else open_backend("cpu")
                for order, rank in enumerate(plan.devices.ranks)
            }
        self.transport = LocalTransport(backends)
        values = {tensor: params[name] for name, tensor in graph.parameters.items()}
        self.states: dict[int, RankState] = {}
        self._interpreters: dict[int, Interpreter] = {}
        for index, stage in enumerate(program.stages):
            for rank in stage.mesh.process_ids:
                place = place_of(stage.mesh, rank)
                state = self.states[rank] = RankState(
                    graph, stage.weights, place, backends[rank], values, plan.optimizer
                )
                self._interpreters[rank] = Interpreter(graph, program, index, rank, backends[rank], state)

    def step(self, batch: Mapping[str, Any]) -> float:
        results = self._run(batch, Update(self.plan.optimizer, self.steps + 1, *self._settings))
        self.steps += 1
        return float(next(iter(self._outputs(results).values())).item())

    def outputs_and_gradients(self, batch: Mapping[str, Any]) -> tuple[dict[str, HostArray], dict[str, HostArray]]:
        """What the next step would compute, before clipping. It changes nothing."""
        graph, results = self.plan.graph, self._run(batch, None, keep_gradients=True)
        gradients = {}
        for name, index in graph.parameters.items():
            if index in graph.trainable:
                pieces = [
                    (rank, result.gradients[index]) for rank, result in results.items() if index in result.gradients
                ]
                gradients[name] = self._assemble(graph.tensors[index], pieces).reshape(graph.tensors[index].shape)
        return self._outputs(results), gradients

    def _run(
        self, batch: Mapping[str, Any], update: Update | None, keep_gradients: bool = False
    ) -> dict[int, StepResult]:
        inputs = {tensor: batch[name] for name, tensor in self.plan.graph.inputs.items()}
        request = StepRequest(inputs, (self.seed, self.steps), update, keep_gradients)
        return self.transport.run({rank: one.step(request) for rank, one in self._interpreters.items()})

    def _outputs(self, results: Mapping[int, StepResult]) -> dict[str, HostArray]:
        graph, outputs = self.plan.graph, {}
        for name, operand in graph.outputs.items():
            pieces = [(rank, piece) for rank, result in results.items() for piece in result.outputs[name]]
            whole = self._assemble(graph.tensors[operand.tensor], pieces)
            outputs[name] = whole.transpose(sum(operand.axes, ())).reshape(graph.shape_of(operand))
        return outputs

    def _assemble(self, tensor: Tensor, pieces: Iterable[tuple[int, Piece]]) -> HostArray:
        whole = np.zeros(tensor.factors, widened(tensor.dtype) if is_float(tensor.dtype) else tensor.dtype)
        for rank, (box, array) in pieces:
            whole[slices(box)] += self.transport.backends[rank].to_host(array).astype(whole.dtype, copy=False)
        return whole
