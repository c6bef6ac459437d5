"""Sequential tree-reweighted message passing (Kolmogorov, 2006), over a piece of the graph or all of it."""

from math import inf
from typing import NamedTuple

import numpy as np

from planner.solver.graph import Array
from planner.solver.wide.arrays import Network, kernel

OUTSIDE = -1


class Piece(NamedTuple):
    """The working arrays for solving the nodes of some `order`. Each thread has its own."""

    rank: Array  # [node]: its place in the order, or OUTSIDE
    unary: Array  # [label]: priced, and with the edges to the nodes outside
    pairs: Array  # priced, and laid out like `Network.pair_cost`
    messages: Array
    belief: Array  # of one node
    choices: Array  # [node]


def piece_of(net: Network, choices: Array, messages: Array) -> Piece:
    pairs = net.pair_cost.copy() if len(net.pair_usage) else net.pair_cost
    belief = np.zeros(np.diff(net.first_label).max())
    return Piece(np.full(len(choices), OUTSIDE), net.cost.copy(), pairs, messages.copy(), belief, choices.copy())


def set_prices(net: Network, piece: Piece, prices: Array) -> Array:
    """Price the edges' usage, which is at all times. Returns the running sum of the prices, for `price_labels`."""
    summed = np.append(0.0, prices.cumsum())
    if len(net.pair_usage):
        np.add(net.pair_cost, summed[-1] * net.pair_usage, out=piece.pairs)
    return summed


@kernel
def price_labels(net: Network, piece: Piece, order: Array, summed_prices: Array) -> None:
    loads = net.loads
    for node in order:
        first, stop = net.first_label[node], net.first_label[node + 1]
        own, cost = piece.unary[first:stop], net.cost[first:stop]
        for label in range(len(own)):
            own[label] = cost[label]
        for load in range(loads.first[node], loads.first[node + 1]):
            price = summed_prices[loads.end[load]] - summed_prices[loads.begin[load]]
            usage = loads.usage[loads.start[load] :]
            for label in range(len(own)):
                own[label] += price * usage[label]


@kernel
def solve_piece(net: Network, piece: Piece, order: Array, rounds: int) -> float:
    """Pass messages forward and back `rounds` times, and choose. Returns a lower bound on the piece's optimum.

    With no rounds there is one backward pass. It is exact on a tree whose nodes each have one earlier neighbour.
    """
    rank, belief, messages, bound = piece.rank, piece.belief, piece.messages, 0.0
    for left in range(max(2 * rounds - 1, 0), -1, -1):
        step, bound = left % 2 * 2 - 1, 0.0
        for place in range(len(order)):
            node = order[place if step > 0 else len(order) - 1 - place]
            own = piece.unary[net.first_label[node] : net.first_label[node + 1]]
            size, ahead, behind = len(own), 0, 0
            for label in range(size):
                belief[label] = own[label]
            for arc in range(net.first_arc[node], net.first_arc[node + 1]):
                if rank[net.target[arc]] > OUTSIDE:
                    is_ahead = (rank[net.target[arc]] - rank[node]) * step > 0
                    ahead, behind = ahead + is_ahead, behind + 1 - is_ahead
                    received = messages[net.inbox[arc] :]
                    for label in range(size):
                        belief[label] += received[label]
            share, lowest = 1 / max(ahead, behind, 1) if rounds else 1.0, inf
            for label in range(size):
                lowest = min(lowest, belief[label])
            bound += lowest
            for label in range(size):
                belief[label] = (belief[label] - lowest) * share
            for arc in range(net.first_arc[node], net.first_arc[node + 1]):
                if rank[net.target[arc]] > OUTSIDE and (rank[net.target[arc]] - rank[node]) * step > 0:
                    sent = messages[net.inbox[net.reverse[arc]] : net.inbox[net.reverse[arc] + 1]]
                    bound += _send(belief[:size], messages[net.inbox[arc] :], piece.pairs[net.table[arc] :], sent)

    for node in order:  # each chooses given the earlier ones, and a tie keeps the old choice
        own = piece.unary[net.first_label[node] : net.first_label[node + 1]]
        size, best = len(own), piece.choices[node]
        for label in range(size):
            belief[label] = own[label]
        for arc in range(net.first_arc[node], net.first_arc[node + 1]):
            other = net.target[arc]
            if rank[other] > OUTSIDE:
                row = net.table[net.reverse[arc]] + piece.choices[other] * size
                entries = messages[net.inbox[arc] :] if rank[other] > rank[node] else piece.pairs[row:]
                for label in range(size):
                    belief[label] += entries[label]
        for label in range(size):
            if belief[label] < belief[best]:
                best = label
        piece.choices[node] = best
    return bound


@kernel
def _send(belief: Array, received: Array, table: Array, sent: Array) -> float:
    """A min-plus product that starts from the best row, and skips the rows that cannot then lower any entry."""
    width, best, lowest = len(sent), 0, inf
    for row in range(len(belief)):
        if belief[row] - received[row] < lowest:
            best, lowest = row, belief[row] - received[row]
    highest, entries = -inf, table[best * width :]
    for column in range(width):
        sent[column] = lowest + entries[column]
        highest = max(highest, sent[column])
    for row in range(len(belief)):
        offset = belief[row] - received[row]
        if offset < highest and row != best:
            entries = table[row * width :]
            for column in range(width):
                sent[column] = min(sent[column], offset + entries[column])
    lowest = inf
    for column in range(width):
        lowest = min(lowest, sent[column])
    for column in range(width):
        sent[column] -= lowest
    return lowest
