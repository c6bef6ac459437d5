"""Reductions of the limit: fewer times, fewer loads, and no choice that cannot fit."""

from dataclasses import replace
from math import inf

import numpy as np

from planner.solver.graph import Array
from planner.solver.problem import over_time
from planner.solver.wide.model import USAGE, Model, least, runs, starts_of
from planner.solver.wide.rewriting import distinct_rows

SWEEPS = 6  # over the times, in turn forward and backward


def compact_loads(model: Model) -> Model:
    """Take each load's least usage out of the room, and keep only the times at which the limit can be the tightest."""
    model = _with_nodes_usage_as_loads(model)
    floors = least(model.load_usage, model.load_starts)
    usage = model.load_usage - np.repeat(floors, model.load_sizes)
    room = model.room - over_time(model.load_span, floors, len(model.room))
    peaks, spans = -least(-usage, model.load_starts), model.load_span
    keep = over_time(spans, peaks, len(room)) + model.edge_usage(np.maximum) > room
    for sweep in range(SWEEPS):
        room, spans = room[keep], starts_of(keep)[spans]
        keep, alive = np.ones(len(room), bool), peaks * (spans[:, 0] < spans[:, 1])
        # A time is implied by the next if it has more room, even with all that ends in between at its largest.
        ending, starting = (np.bincount(spans[:, side], alive, len(room) + 1)[1:-1] for side in (1, 0))
        if sweep % 2:
            keep[1:] = room[1:] - starting < room[:-1]
        else:
            keep[:-1] = room[:-1] - ending < room[1:]
    return at_times(replace(model, load_span=spans, load_usage=usage, room=room), keep)


def at_times(model: Model, keep: Array) -> Model:
    """The model with a limit only where `keep` is true. Its loads are in the order of their nodes, one to a span."""
    usage, spans = model.load_usage, starts_of(keep)[model.load_span]
    live = np.flatnonzero((least(-usage, model.load_starts) < 0) & (spans[:, 0] < spans[:, 1]))
    loads, place = distinct_rows(model.load_node[live], *spans[live].T)
    starts, lengths = starts_of(model.sizes[loads[:, 0]]), model.load_sizes[live]
    usage = np.bincount(runs(starts[place], lengths), usage[runs(model.load_starts[live], lengths)], starts[-1])
    return replace(
        model, load_node=loads[:, 0], load_span=loads[:, 1:], load_usage=usage.astype(float), room=model.room[keep]
    )


def oversized(model: Model) -> Array:
    """The labels that overflow at some time, even with every other node at its smallest. The loads are compact."""
    barred = np.zeros(len(model.unary), bool)
    room = model.room - model.edge_usage(np.minimum)
    if room.min(initial=inf) < 0:
        return ~barred
    tightest = _range_minima(room, model.load_span)
    barred[model.load_labels[model.load_usage > np.repeat(tightest, model.load_sizes)]] = True
    return barred


def _with_nodes_usage_as_loads(model: Model) -> Model:
    if not model.has_lasting_usage:
        return model
    unary, nodes = model.unary.copy(), len(model.sizes)
    unary[:, USAGE] = 0
    return replace(
        model,
        unary=unary,
        load_node=np.append(model.load_node, np.arange(nodes)),
        load_span=np.concatenate([model.load_span, np.tile([0, len(model.room)], (nodes, 1))]),
        load_usage=np.append(model.load_usage, model.unary[:, USAGE]),
    )


def _range_minima(values: Array, spans: Array) -> Array:
    """The least value in each span, from two overlapping windows whose width is a power of two."""
    found, width = np.empty(len(spans)), 1
    while len(values):
        fits = np.flatnonzero(spans[:, 1] - spans[:, 0] >= width)
        found[fits] = np.minimum(values[spans[fits, 0]], values[spans[fits, 1] - width])
        values, width = np.minimum(values[:-width], values[width:]), 2 * width
    return found
