"""Models with embedding tables that have optimizers of their own, and random plans for them."""

import random
from functools import cache
from math import prod

import numpy as np

from planner import nn, trace
from strategy.tables import with_tables_at_rest
from strategy.variants import job_variant
from support.random_plans import MESH_SHAPES, random_plan
from support.zoo import Specimen, normal

OPTIMIZERS = {"wide": "ftrl", "deep": "lazy-adam", "places": "sparse-adam"}


def skewed_ids(seed, rows, *shape):
    return np.random.default_rng(seed).zipf(1.5, shape) * 7 % rows


def awkward_batch(seed, size=5):
    return {"ids": skewed_ids(seed, 23, size, 3), "item": skewed_ids(seed + 9, 23, size).astype(np.int32)}


@cache
def awkward_tables(dtype=None):
    """A table read at both ends of the model, one without width, and one read without the batch and by top-k."""

    def model(p, b):
        deep = nn.embedding(p["deep"], b["ids"].T).sum(axis=0) + p["places"][np.array([4, 0, 4])].sum(axis=0)
        hidden = np.tanh(deep.reshape(-1, 2, 3) * p["scale"]).reshape(-1, 6) @ p["dense"]
        chosen = nn.top_k(p["scale"][0] * (b["ids"] + 1.0).astype(np.float32), 2)
        hidden = hidden * p["deep"][b["item"]] + p["places"][chosen].mean(axis=1)
        return np.mean((hidden.sum(axis=1) + p["wide"][b["ids"]].sum(axis=1)) ** 2)

    params = normal(wide=(23,), deep=(23, 6), places=(6, 6), scale=(2, 3), dense=(6, 6))
    graph = trace(model, params, awkward_batch(0))
    return Specimen(job_variant(graph, dtype=dtype, table_optimizer=OPTIMIZERS), params, awkward_batch(0))


def random_table_plan(graph, number):
    rng, stages = random.Random(number), (1, 2, 3, 1, 2)[number % 5]
    shapes = [shape for shape in MESH_SHAPES if prod(shape) <= (8, 6, 4)[stages - 1]]
    return with_tables_at_rest(random_plan(graph, rng, stages, shapes))
