"""`meshplan plan`, `estimate` and `show`."""

import json
import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any

import planner
from mesh import Cluster, InputError
from planner.cli.arguments import RECIPE_FLAGS
from strategy.graph import Graph
from strategy.plan import Plan

if TYPE_CHECKING:
    from planner.frontend.models import AnyModel
    from planner.reports.export import Export

SEARCH_FLAGS = (*RECIPE_FLAGS, "stage_map", "seconds")


def plan(arguments: Namespace) -> None:
    cluster = cluster_of(arguments)
    graph = graph_of(planner.open_model(arguments.model), arguments)
    _deliver(planner.plan(graph, cluster, **options_of(arguments)), arguments)


def estimate(arguments: Namespace) -> None:
    if arguments.runs is not None:
        from planner.cli.runs import estimate_runs

        return estimate_runs(arguments)
    needed = {"MODEL": arguments.model, "--cluster": arguments.cluster, "--batch": arguments.batch}
    if missing := [name for name, value in needed.items() if value is None]:
        raise InputError(f"These arguments are required: {', '.join(missing)}. Or give a table with --runs.")
    cluster = cluster_of(arguments)
    graph = graph_of(planner.open_model(arguments.model), arguments)
    return _deliver(planner.estimate(graph, cluster, **options_of(arguments)), arguments)


def show(arguments: Namespace) -> None:
    found = Plan.load(arguments.file)
    _save_reports(found, arguments)
    if arguments.export is None:
        _print(found, arguments)
    else:
        from planner.reports.export import export_recipe

        _print(export_recipe(found, arguments.export), arguments)


def cluster_of(arguments: Namespace, default: Cluster | None = None) -> Cluster:
    spec = default if arguments.cluster is None and default else arguments.cluster
    return Cluster.parse(spec, internode_gbps=arguments.internode_gbps, memory=arguments.memory)


def graph_of(model: "AnyModel", arguments: Namespace) -> Graph:
    return model.graph(**given(arguments, "batch", "seq", "dtype", "forward_only", "trainable", "lora_rank"))


def options_of(arguments: Namespace) -> dict[str, Any]:
    options = given(arguments, *SEARCH_FLAGS, "optimizer", "stack", "device")
    return options | {"table_optimizer": table_optimizer_of(arguments)}


def table_optimizer_of(arguments: Namespace) -> dict[str, str] | None:
    """By glob. A name without one is for every table."""
    by_glob: dict[str, str] = {}
    for glob, _, name in (text.rpartition("=") for text in arguments.table_optimizer or ()):
        if by_glob.setdefault(glob or "*", name) != name:
            raise InputError(f"--table-optimizer gives {glob or '*'!r} two optimizers. Write each as GLOB=NAME.")
    return by_glob or None


def given(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in names and value is not None}


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False))


def _deliver(found: Plan, arguments: Namespace) -> None:
    if arguments.output is not None:
        found.save(arguments.output)
        print(f"Saved the plan to {arguments.output}", file=sys.stderr)
    _save_reports(found, arguments)
    _print(found, arguments)


def _save_reports(found: Plan, arguments: Namespace) -> None:
    if arguments.html is None and arguments.trace is None:
        return
    report = planner.report(found)
    for what, path, save in (("report", arguments.html, report.save), ("trace", arguments.trace, report.save_trace)):
        if path is not None:
            save(path)
            print(f"Saved the {what} to {path}", file=sys.stderr)


def _print(found: "Plan | Export", arguments: Namespace) -> None:
    if arguments.json:
        print_json(found.to_dict())
    else:
        print(found)
