"""Graphs for the planner's tests. They are traced from shapes, so they can be of any size."""

from functools import cache
from itertools import pairwise

import numpy as np

import planner
from planner import Spec


def mlp(widths, batch):
    def loss(weights, x):
        for weight in weights:
            x = np.tanh(x @ weight)
        return (x**2).mean()

    return planner.trace(
        loss, [Spec(pair, "float32") for pair in pairwise(widths)], Spec((batch, widths[0]), "float32")
    )


def unrolled(steps, width, batch):
    def loss(weight, x):
        for _ in range(steps):
            x = np.tanh(x @ weight)
        return (x**2).mean()

    return planner.trace(loss, Spec((width, width), "float32"), Spec((batch, width), "float32"))


@cache
def preset(name, batch, seq, **job):
    return planner.load(name, batch=batch, seq=seq, **job)
