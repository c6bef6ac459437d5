"""Large-neighbourhood moves: solve a piece of the graph at some prices, and keep the parts of its answer that pay."""

from typing import NamedTuple

from planner.solver.graph import Array
from planner.solver.wide.arrays import Network, kernel
from planner.solver.wide.messages import OUTSIDE, Piece, price_labels, solve_piece

REACHED = OUTSIDE - 1  # the rank of a node that a traversal has seen
HUB_ARCS = 16  # a small piece leaves out nodes with more: they would scatter it, and hardly ever move


class Walk(NamedTuple):
    """A plan under change. It is judged by its cost, plus `price * excess + fine * max(excess, 0)` at each time."""

    choices: Array  # [node]. Between moves, the piece's choices are the same.
    excess: Array  # [time]: usage less room
    price: Array  # [time]
    fine: Array  # [time]
    order: Array  # [node], working space like the rest
    queue: Array  # [node]
    steps: Array  # [time + 1], and zero between moves


@kernel
def move(net: Network, piece: Piece, walk: Walk, draws: Array, summed_prices: Array, warm: Array) -> None:
    """One move for each row of `draws`: a seed, a size, and rounds of messages from `warm` on, or none for a tree."""
    for draw in range(len(draws)):
        rounds = draws[draw, 2]
        order = walk.order[: _grow(net, piece.rank, walk, draws[draw, 0], draws[draw, 1], rounds == 0)]
        price_labels(net, piece, order, summed_prices)
        for node in order:
            own = piece.unary[net.first_label[node] : net.first_label[node + 1]]
            for arc in range(net.first_arc[node], net.first_arc[node + 1]):
                other = net.target[arc]
                if piece.rank[other] == OUTSIDE:
                    entries = piece.pairs[net.table[net.reverse[arc]] + walk.choices[other] * len(own) :]
                    for label in range(len(own)):
                        own[label] += entries[label]
                else:
                    inbox, start = piece.messages[net.inbox[arc] :], warm[net.inbox[arc] :]
                    for label in range(len(own)):
                        inbox[label] = start[label] if rounds else 0.0
        solve_piece(net, piece, order, rounds)
        for node in order:
            piece.rank[node] = OUTSIDE
        adopt(net, piece, walk, order)


@kernel
def _grow(net: Network, rank: Array, walk: Walk, seed: int, size: int, is_tree: bool) -> int:
    """Put a random connected piece in `walk.order`, and return its size. A tree's nodes share no other edges."""
    queue = walk.queue
    queue[0] = seed % len(rank)
    rank[queue[0]], head, tail, count = REACHED, 0, 1, 0
    window = 1 << (seed >> 40) % 12  # from breadth first to any node of the frontier
    while head < tail and count < size:
        seed = (seed * 6364136223846793005 + 1442695040888963407) & 0x7FFF_FFFF_FFFF_FFFF  # Knuth's generator
        pick = head + (seed >> 32) % min(tail - head, window)
        node = queue[pick]
        queue[pick], queue[head] = queue[head], node
        head += 1
        first, stop, inside = net.first_arc[node], net.first_arc[node + 1], 0
        if count and stop - first > HUB_ARCS + size // 8 and size < len(rank):
            continue
        for arc in range(first, stop):
            inside += rank[net.target[arc]] > OUTSIDE
        if is_tree and inside > 1:
            continue
        walk.order[count], rank[node] = node, count
        count += 1
        for arc in range(first, stop):
            if rank[net.target[arc]] == OUTSIDE:
                queue[tail], rank[net.target[arc]] = net.target[arc], REACHED
                tail += 1
    for place in range(tail):
        rank[queue[place]] = max(rank[queue[place]], OUTSIDE)
    return count


@kernel
def adopt(net: Network, piece: Piece, walk: Walk, nodes: Array) -> None:
    """The nodes whose choices in the piece differ from the walk's fall into connected parts. Take each that pays."""
    choices, trial, part, steps, loads = walk.choices, piece.choices, walk.queue, walk.steps, net.loads
    for start in nodes:
        if trial[start] == choices[start]:
            continue
        part[0], piece.rank[start] = start, REACHED
        done, count, change, more, begin, end = 0, 1, 0.0, 0.0, len(walk.excess), 0
        while done < count:
            node = part[done]
            done += 1
            old, new, first = choices[node], trial[node], net.first_label[node]
            change += net.cost[first + new] - net.cost[first + old]
            for arc in range(net.first_arc[node], net.first_arc[node + 1]):
                other = net.target[arc]
                if trial[other] != choices[other]:
                    if piece.rank[other] == OUTSIDE:
                        part[count], piece.rank[other] = other, REACHED
                        count += 1
                    if other < node:  # the edge is counted from its other end
                        continue
                width = net.first_label[other + 1] - net.first_label[other]
                before = net.table[arc] + old * width + choices[other]
                after = net.table[arc] + new * width + trial[other]
                change += net.pair_cost[after] - net.pair_cost[before]
                if len(net.pair_usage):
                    more += net.pair_usage[after] - net.pair_usage[before]
            for load in range(loads.first[node], loads.first[node + 1]):
                grown = loads.usage[loads.start[load] + new] - loads.usage[loads.start[load] + old]
                if grown:
                    steps[loads.begin[load]] += grown
                    steps[loads.end[load]] -= grown
                    begin, end = min(begin, loads.begin[load]), max(end, loads.end[load])
        if more:
            begin, end = 0, len(walk.excess)
        moved, excess = steps[begin:end], walk.excess[begin:end]
        price, fine = walk.price[begin:end], walk.fine[begin:end]
        for time in range(len(moved)):
            more += moved[time]
            moved[time] = excess[time] + more
            change += price[time] * more + fine[time] * (max(moved[time], 0.0) - max(excess[time], 0.0))
        for time in range(len(moved)):
            excess[time] = moved[time] if change < 0 else excess[time]
            moved[time] = 0.0
        steps[end] = 0.0
        for place in range(count):
            node = part[place]
            choices[node] = trial[node] = trial[node] if change < 0 else choices[node]
            piece.rank[node] = OUTSIDE
