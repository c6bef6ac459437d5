"""A plan as the plain data that `--json` prints."""

from __future__ import annotations

from collections import Counter
from math import isfinite
from typing import Any

from strategy.graph import Graph
from strategy.plan import Plan, SearchReport
from strategy.summary.layers import layers_by_stage

_PREDICTED = ("step_seconds", "tokens_per_second", "mfu", "peak_bytes", "device_bytes", "fits")


def as_dict(plan: Plan) -> dict[str, Any]:
    graph, prediction = plan.graph, plan.prediction
    return {
        "model": graph.name,
        "parameters": plan.parameters,
        "trainable_parameters": sum(graph.tensors[index].size for index in graph.trainable),
        "dtype": _weight_dtype(graph),
        "optimizer": plan.optimizer if graph.trainable else None,
        "table_optimizers": plan.table_optimizers,
        "batch": graph.batch_size,
        "seq": graph.sequence_length if graph.sequence_axes else None,
        "cluster": str(plan.cluster),
        "devices": sum(stage.mesh.size for stage in plan.stages),
        **{key: getattr(plan, key) if prediction else None for key in _PREDICTED},
        "compute_seconds": float(prediction.compute_seconds) if prediction else None,
        "exposed_seconds": float(prediction.exposed_seconds) if prediction else None,
        "likely_error": float(prediction.likely_error) if prediction else None,
        "unvalidated": list(prediction.unvalidated) if prediction else None,
        "stack": plan.stack.name,
        "micro_batches": int(plan.micro_batches),
        "schedule": str(plan.schedule),
        "virtual_stages": len(plan.chunks) // len(plan.stages),
        "stages": [_stage(plan, index, layers) for index, layers in enumerate(layers_by_stage(plan))],
        **(_search(plan.search) if plan.search else {}),
        "notes": list(plan.notes),
    }


def _weight_dtype(graph: Graph) -> str | None:
    elements: Counter[Any] = Counter()
    for index in sorted(graph.weights):
        elements[graph.tensors[index].dtype] += graph.tensors[index].size
    return str(elements.most_common(1)[0][0]) if elements else None


def _stage(plan: Plan, index: int, layers: float) -> dict[str, Any]:
    mesh = plan.stages[index].mesh
    blocks = [block for chunk in plan.chunks[index :: len(plan.stages)] for block in chunk.blocks]
    memory = plan.prediction.memory[index] if plan.prediction else None
    return {
        "devices": list(mesh.process_ids),
        "gpus": [gpu.name for gpu in plan.gpus(index)],
        "mesh": dict(zip(mesh.dim_names, mesh.shape, strict=True)),
        "layers": layers,
        "ops": sum(int(block.stop - block.start) for block in blocks),
        "recompute": dict(sorted(Counter(str(block.recompute) for block in blocks).items())),
        "peak_bytes": int(sum(memory)) if memory else None,
        "memory": {part: int(size) for part, size in memory._asdict().items()} if memory else None,
    }


def _search(search: SearchReport) -> dict[str, Any]:
    recipe = None
    if search.recipe:
        settings = {key: str(one) if isinstance(one, str) else one for key, one in search.recipe._asdict().items()}
        recipe = {**settings, "flags": search.recipe.flags, "step_seconds": search.recipe_seconds}
    return {
        "gap": float(search.gap) if isfinite(search.gap) else None,  # JSON has no infinity
        "search_seconds": float(search.seconds),
        "search_device": search.device,
        "recipe": recipe,
    }
