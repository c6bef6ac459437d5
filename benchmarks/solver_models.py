"""How long `planner.plan` takes on models with long skip connections: `python -m benchmarks.solver_models`."""

import argparse
import time
from math import prod
from unittest import mock

import numpy as np

import planner
from mesh import Cluster, ProcessMesh
from planner.solver.wide import driver

WIDTH = 2048
ROWS = 65536


def dense_net(layers, growth=512):
    """Each layer reads the concatenation of the input and all earlier layers' results."""

    def loss_fn(params, batch):
        features = [batch["x"]]
        for layer in range(layers):
            hidden = np.maximum(np.concatenate(features, -1) @ params[f"squeeze{layer}"], 0)
            features.append(np.maximum(hidden @ params[f"grow{layer}"], 0))
        return np.mean((np.concatenate(features, -1) @ params["head"] - batch["x"]) ** 2)

    shapes = {"head": (WIDTH + layers * growth, WIDTH)}
    for layer in range(layers):
        shapes[f"squeeze{layer}"], shapes[f"grow{layer}"] = (WIDTH + layer * growth, 4 * growth), (4 * growth, growth)
    return traced(loss_fn, shapes)


def u_net(levels, blocks=3):
    """Every block on the way down hands its result to a block on the way up, and all read one time embedding."""
    widths = [WIDTH << min(level, 2) for level in range(levels) for _ in range(blocks)]
    shapes = {"time": (WIDTH, WIDTH), "head": (widths[0], WIDTH)}
    for at, width in enumerate(widths):
        above, below = ([WIDTH, *widths])[at], [*widths, widths[-1]][at + 1]
        for name, reads in ((f"down{at}", above), (f"up{at}", below + width)):
            shapes |= {f"{name}.in": (reads, width), f"{name}.time": (WIDTH, width), f"{name}.out": (width, width)}

    def loss_fn(params, batch):
        embedding = np.tanh(batch["x"] @ params["time"])

        def block(name, x):
            hidden = x @ params[f"{name}.in"] + embedding @ params[f"{name}.time"]
            return hidden + np.maximum(hidden, 0) @ params[f"{name}.out"]

        skips = [batch["x"]]
        for at in range(len(widths)):
            skips.append(block(f"down{at}", skips[-1]))
        x = skips[-1]
        for at in reversed(range(len(widths))):
            x = block(f"up{at}", np.concatenate([x, skips.pop()], -1))
        return np.mean((x @ params["head"] - batch["x"]) ** 2)

    return traced(loss_fn, shapes)


def traced(loss_fn, shapes):
    params = {name: planner.Spec(shape, "float32") for name, shape in shapes.items()}
    return planner.trace(loss_fn, params, {"x": planner.Spec((ROWS, WIDTH), "float32")})


# Each with a device's memory at which the limit binds.
MODELS = {"densenet": (lambda: dense_net(32), "3GiB"), "unet": (lambda: u_net(4), "10GiB")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: both")
    names = parser.parse_args().model or MODELS
    print("| model | ops | cluster | CPU seconds | wide solves | stages | gap | speed-up over the best recipe |")
    print("| --- " * 8 + "|")
    for name in names:
        build, tight = MODELS[name]
        graph = build()
        jobs = [("8xh100", None, None), ("4x8xh100", None, None), ("8xh100", tight, None), ("8xh100", tight, (2, 4))]
        for spec, memory, shape in jobs:
            cluster, mesh = Cluster.parse(spec, memory=memory), shape and ProcessMesh(shape, range(prod(shape)))
            with mock.patch.object(driver, "solve_wide", wraps=driver.solve_wide) as wide:
                started = time.process_time()
                plan = planner.plan(graph, cluster, mesh=mesh, device="cpu")
                seconds = time.process_time() - started
            found = plan.to_dict()
            where = spec + (f", {memory}" if memory else "") + (f", mesh {shape}" if shape else "")
            gain = f"{found['recipe']['step_seconds'] / found['step_seconds']:.2f}" if found["recipe"] else "no recipe"
            print(
                f"| {name} | {len(graph.nodes)} | {where} | {seconds:.1f} | {wide.call_count} | {len(found['stages'])} "
                f"| {found['gap']:.2%} | {gain} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
