"""Trains a module under a plan and in this process alone, and compares the two. Every rank of a job calls these."""

import os
import random
import sys
from copy import deepcopy
from dataclasses import replace
from datetime import timedelta
from math import prod

import torch
import torch.distributed as dist

import planner
from mesh import Cluster
from planner.pytorch.world import join_world
from support import conformance
from support.random_plans import random_plan
from support.running import assert_close
from support.torch_models import torch_batch, torch_model

# With so large an eps, Adam does not amplify the rounding in gradients that are nearly zero.
ADAMW = {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.1}
_MESH_SHAPES = [(1,), (2,), (3,), (4,), (2, 2), (1, 3)]


def drawn_plan(graph, size, number, stages=1, idle=0):
    """A random plan for a job of that size."""
    rng = random.Random(f"{graph.name} {size} {number}")
    shapes = [shape for shape in _MESH_SHAPES if prod(shape) <= size - idle - stages + 1]
    while (plan := random_plan(graph, rng, stages, shapes)).devices.device_count != size - idle:
        pass
    return replace(plan, cluster=Cluster(f"{size}xh100"))


def loss_of(result):
    return result if isinstance(result, torch.Tensor) else result["loss"]


def as_arrays(tensors):
    return {name: tensor.detach().cpu().double().numpy() for name, tensor in tensors.items()}


def assert_same_gradients(model, reference, limit):
    """DTensor itself puts the shards together, so this checks their placements too."""
    found, expected = {}, {}
    for (name, parameter), original in zip(model.named_parameters(), reference.parameters(), strict=True):
        if parameter.device_mesh.get_coordinate() is None:
            assert parameter.grad is None and not parameter.to_local().numel()
        elif parameter.grad is not None:
            found[name] = parameter.grad.full_tensor()
        if original.grad is not None:
            expected[name] = original.grad
            if parameter.device_mesh.get_coordinate() is None:
                found[name] = original.grad
    assert_close(as_arrays(found), as_arrays(expected), limit)


def assert_trains_alike(module, plan, batches, limit=2e-3, rows_of=None, optimizer=(), **options):
    """The losses, the first gradients, their norms and what the steps do to the weights. Returns both models."""
    model, reference = planner.parallelize(module, plan, **options), deepcopy(module)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in module.named_parameters()]
    optimizers = [torch.optim.AdamW(one.parameters(), **ADAMW, **dict(optimizer)) for one in (model, reference)]
    for step, batch in enumerate(batches):
        expected = loss_of(reference(**batch))
        expected.backward()
        loss = model.forward_backward(**rows_of(model, batch) if rows_of else batch)
        torch.testing.assert_close(loss, expected.detach(), rtol=limit / 10, atol=0)
        if not step:
            assert_same_gradients(model, reference, limit)
        norms = model.clip_grad_norm_(1.0), torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        torch.testing.assert_close(*norms, rtol=limit, atol=0)
        for one in optimizers:
            one.step()
            one.zero_grad()
    start, states = as_arrays(module.state_dict()), map(as_arrays, (model.full_state_dict(), reference.state_dict()))
    assert_close(*({name: value - start[name] for name, value in state.items()} for state in states), 5 * limit)
    return model, reference


def assert_same_on_all_ranks(tensor):
    copies = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(copies, tensor)
    assert all(torch.equal(copy, tensor) for copy in copies)


def run_rank(device, folder):
    """One of four processes that were each started afresh, as CUDA needs."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store, library = dist.FileStore(f"{folder}/store", size), "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(library, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=100))
    world = join_world(device)
    for name in conformance.CASES:
        conformance.run_case(name, world.transport)
    module, batch = torch_model("gpt2"), torch_batch("gpt2")
    graph, batch = planner.trace(module, **batch), {name: value.to(world.device) for name, value in batch.items()}
    for stages in (1, 2):
        assert_trains_alike(module.to(world.device), drawn_plan(graph, size, 0, stages), [batch] * 2, device=device)
    dist.destroy_process_group()
    print("plans passed")


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
