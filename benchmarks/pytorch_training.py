"""Training steps under `planner.parallelize`, DDP, FSDP2 and hand-written DTensor tensor parallelism, in one run.

torchrun --standalone --nproc-per-node 2 -m benchmarks.pytorch_training [--rounds N] [model ...]

All four take float32 weights, the same global batch and a fused AdamW. They take turns, so noise falls on all alike.
"""

import argparse
import statistics
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import planner
from cuda_kernels.transport import AllGather, RankWork
from mesh import Cluster, NodeGroup
from planner.cost.efficiencies import NCCL
from planner.measure.calibration import calibrate
from planner.pytorch.world import World, join_world

Batch = dict[str, torch.Tensor]
OURS, WARM_UP_STEPS = "parallelize", 2


class MLP(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        block = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.layers = nn.ModuleList(deepcopy(block) for _ in range(depth))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        for layer in self.layers:
            x = x + layer(x)
        return {"loss": x.square().mean()}


def mlp(rows: int) -> tuple[nn.Module, Batch, dict[str, Any]]:
    styles = {"layers.*.0": ColwiseParallel(), "layers.*.2": RowwiseParallel()}
    return MLP(1024, 4), {"x": torch.randn(rows, 1024)}, styles


def llama(width: int, rows: int, length: int) -> tuple[nn.Module, Batch, dict[str, Any]]:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    module = LlamaForCausalLM(LlamaConfig(vocab_size=4096, num_hidden_layers=4, use_cache=False, **sizes))
    styles = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        "model.layers.*.mlp.[gu]*_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    return module, dict.fromkeys(("input_ids", "labels"), torch.randint(4096, (rows, length))), styles


# In the first two, weights dominate the traffic.
MODELS = {
    "mlp-16": partial(mlp, 16),
    "llama-2x16": partial(llama, 768, 2, 16),
    "llama-4x128": partial(llama, 512, 4, 128),
    "llama-8x256": partial(llama, 256, 8, 256),
}


def seconds_of(world: World, work: Callable[[], object]) -> float:
    """Until the slowest rank is done."""
    dist.barrier()
    started = perf_counter()
    work()
    world.backend.synchronize()
    return float(max(world.job.all_gather(perf_counter() - started)))


def link_bandwidth(world: World) -> float:
    """`calibrate` times a copy within one process, which gloo's sockets do not reach."""
    data = world.backend.from_host(np.ones(2**22, np.float32))

    def gather() -> RankWork[None]:
        yield AllGather(tuple(range(world.size)), data, (data.size,) * world.size)

    seconds = statistics.median(seconds_of(world, lambda: world.run(gather())) for _ in range(7))
    return data.size * data.itemsize * (world.size - 1) / seconds / NCCL.link


def stepper(model: nn.Module, gradients: Callable[[], Any]) -> Callable[[], float]:
    kinds = [[one for one in model.parameters() if isinstance(one, DTensor) == kind] for kind in (False, True)]
    optimizer = torch.optim.AdamW([{"params": listed} for listed in kinds if listed], lr=1e-4, fused=True)

    def step() -> float:
        loss = gradients()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def with_autograd(model: nn.Module, batch: Batch) -> Callable[[], float]:
    def gradients() -> torch.Tensor:
        loss = model(**batch)["loss"]
        loss.backward()
        return loss

    return stepper(model, gradients)


def peers(world: World, module: nn.Module, batch: Batch, styles: dict[str, Any]) -> dict[str, Callable[[], float]]:
    mesh = init_device_mesh(world.device.type, (world.size,))
    whole = {name: value.to(world.device) for name, value in batch.items()}
    own = {name: value.chunk(world.size)[world.rank] for name, value in whole.items()}
    replicated, sharded, split = (deepcopy(module).to(world.device) for _ in range(3))
    for layer in (*getattr(sharded, "model", sharded).layers, sharded):
        fully_shard(layer, mesh=mesh, reshard_after_forward=False)
    return {
        "DDP": with_autograd(nn.parallel.DistributedDataParallel(replicated, gradient_as_bucket_view=True), own),
        "FSDP2": with_autograd(sharded, own),
        "DTensor TP": with_autograd(parallelize_module(split, mesh, styles), whole),
    }


def compare(world: World, cluster: Cluster | None, name: str, rounds: int) -> str:
    torch.manual_seed(0)
    module, batch, styles = MODELS[name]()
    plan = world.job.shared_plan(lambda: planner.plan(planner.trace(module, **batch), cluster))
    model = planner.parallelize(module, plan)
    steps = {OURS: stepper(model, lambda: model.forward_backward(**batch))} | peers(world, module, batch, styles)
    losses = [
        statistics.mean(world.job.all_gather([step() for _ in range(WARM_UP_STEPS)][-1])) for step in steps.values()
    ]
    assert max(losses) < 1.001 * min(losses), f"The four disagree about the loss: {losses}"
    samples = [[seconds_of(world, step) for step in steps.values()] for _ in range(rounds)]
    ours, *others = np.median(samples, axis=0)
    cells = [f"{1e3 * seconds:.0f}" for seconds in (ours, *others, plan.step_seconds)]
    return " | ".join(["", name, *cells, f"{min(others) / ours:.2f}×", f"{others[0] / ours:.2f}×", ""]).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    world, cluster = join_world(None), None
    bandwidth = link_bandwidth(world)
    if not world.rank:
        gpu = replace(calibrate(world.device.type).cluster.groups[0].gpu, link_bandwidth=bandwidth)
        cluster = Cluster([NodeGroup(gpu, 1, world.size)])
        print(f"{world.size} ranks on {gpu.name}, links of {bandwidth / 1e9:.2g} GB/s. Median step times in ms.\n")
        print(f"| model | {OURS} | DDP | FSDP2 | DTensor TP | predicted | speed over the best | over DDP |")
        print("| --- |" + " ---: |" * 7)
    for name in arguments.models:
        row = compare(world, cluster, name, arguments.rounds)
        if not world.rank:
            print(row, flush=True)


if __name__ == "__main__":
    main()
