"""Turn a plan that is good at the relaxation's prices into one that fits, and then spend the room that is left."""

import numpy as np

from planner.solver.graph import Array
from planner.solver.wide.arrays import loads_of
from planner.solver.wide.landscape import Landscape
from planner.solver.wide.messages import piece_of, set_prices
from planner.solver.wide.moves import Walk, adopt, move
from planner.solver.wide.relaxation import Relaxation
from planner.solver.wide.timeline import at_times

WATCHED_SHARE = 1e-3  # of the worth of all the room. A time with less is not watched until it overflows.
LOOK_AROUND = 4  # sweeps between looks at the other times, while some watched time overflows
MAX_SWEEPS = 150
FADE, FADED = 0.87, 0.11  # what a sweep leaves of the reward for spare room, and the share at which that ends
FIRST_FINE, FINE_GROWTH = 1e-3, 1.6  # for overflowing by the whole room, as a share of the cost; and for each sweep
STRICT = 1e200  # a fine that no saving repays
FILLING_SWEEPS = 6
MIN_SWEEP = 300  # nodes that a sweep visits, however small the graph
LOOPY_SHARE, LOOPY_ROUNDS = 0.1, 3  # pieces that need not be trees, and their rounds of messages


class Descent:
    """Moves are judged at the watched times alone, which are few. A plan is offered only if it fits at all times."""

    def __init__(self, land: Landscape, relaxation: Relaxation, random: np.random.Generator) -> None:
        self._land, self._relaxation, self._random = land, relaxation, random
        self._piece = piece_of(land.net, relaxation.piece.choices, relaxation.piece.messages)
        worth = relaxation.prices * land.yardstick
        self._watched = worth >= min(WATCHED_SHARE * worth.sum(), worth.max(initial=0))
        self._watch(np.zeros(0, int))

    def repaired(self, choices: Array, reward: float, growth: float = FINE_GROWTH) -> Array | None:
        """Sweep while the reward for spare room fades from that share of its price, and fines for overflow grow."""
        land, random = self._land, self._random
        fines = FIRST_FINE * max(self._relaxation.scale, land.bound) / land.yardstick
        fines[self._watched] += 0.1 * self._prices()
        walk = self._walk(choices)
        for sweep in range(MAX_SWEEPS):
            if land.record.finished:
                break
            prices = self._prices()
            walk.price[:] = reward * prices if reward > FADED else 0
            walk.fine[:] = prices - walk.price + fines[self._watched]
            # A piece is solved at one price for each time, so that price is drawn from between the two slopes.
            above, below = walk.fine * random.random() ** 0.5, (1.5 * prices - walk.price) * random.random() ** 2
            self._sweep(walk, walk.price + np.where(walk.excess > 0, above, below))
            reward *= FADE
            overflows = walk.excess > 0
            fines[np.flatnonzero(self._watched)[overflows]] *= growth
            if overflows.any() and (sweep + 1) % LOOK_AROUND:
                continue
            if self._watch_overflows(walk.choices):
                walk = self._walk(walk.choices)
            elif not overflows.any():
                land.offer(walk.choices)
                if reward <= FADED:
                    return walk.choices
        return None

    def filled(self, choices: Array, sweeps: int = FILLING_SWEEPS, donor: Array | None = None) -> Array:
        """Improve a plan that fits, without letting it overflow: by parts of a `donor`, and then by sweeps."""
        while not self._land.record.finished:
            walk = self._walk(choices)
            walk.fine[:] = STRICT
            if donor is not None:
                self._piece.choices[:] = donor
                adopt(self._net, self._piece, walk, self._land.nodes)
            for _ in range(sweeps):
                if not self._land.record.finished:
                    self._sweep(walk, 2 * self._random.random() ** 2 * self._prices())
            if not self._watch_overflows(walk.choices):
                return walk.choices
        return choices

    def _sweep(self, walk: Walk, prices: Array) -> None:
        """Pieces of all sizes, mostly small, that add up to about one pass over the graph."""
        nodes, random = len(walk.choices), self._random
        visits = max(nodes, MIN_SWEEP)
        sizes = np.minimum(2 * (1 - random.random(visits // 8)) ** -1.5, nodes).astype(np.int64)
        rounds = LOOPY_ROUNDS * (random.random(len(sizes)) < LOOPY_SHARE)
        work = (sizes * (1 + rounds)).cumsum()
        count = min(int(np.searchsorted(work, visits)) + 1, len(sizes))
        draws = np.stack([random.integers(1 << 62, size=count), sizes[:count], rounds[:count]], 1)
        summed = set_prices(self._net, self._piece, prices)
        move(self._net, self._piece, walk, draws, summed, self._relaxation.piece.messages)
        self._land.spend(work[count - 1] / nodes)

    def _walk(self, choices: Array) -> Walk:
        self._piece.choices[:] = choices
        excess = self._model.excess(choices, self._land.edge_usage(choices))
        price, fine, steps = np.zeros(len(excess)), np.zeros(len(excess)), np.zeros(len(excess) + 1)
        return Walk(choices.copy(), excess, price, fine, np.empty_like(choices), np.empty_like(choices), steps)

    def _prices(self) -> Array:
        """Each time's price goes to the nearest time that is watched."""
        return np.bincount(self._nearest, self._relaxation.prices).astype(float)

    def _watch_overflows(self, choices: Array) -> bool:
        """Watch the worst time of each stretch that overflows. False if they all were watched."""
        excess = self._land.excess(choices)
        times = np.flatnonzero(excess > 0)
        stretch = (np.diff(times, prepend=-2) > 1).cumsum()
        worst = times[np.lexsort((-excess[times], stretch))][np.diff(stretch, prepend=0) > 0]
        if self._watched[worst].all():
            return False
        self._watch(worst)
        return True

    def _watch(self, times: Array) -> None:
        self._watched[times] = True
        self._model = at_times(self._land.model, self._watched)
        self._net = self._land.net._replace(loads=loads_of(self._model))
        times = np.flatnonzero(self._watched)
        self._nearest = np.searchsorted((times[1:] + times[:-1]) / 2, np.arange(len(self._watched)))
