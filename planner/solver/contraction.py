"""The one operation of elimination: add two tables, and take the minimum over some of their axes."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from cuda_kernels.cpu import minplus
from planner.solver.graph import Array, Scope

MinPlus = Callable[[Array, Array], Array]

DENSE_ADDITIONS = 1 << 16  # a product this small is not worth searching for forbidden choices


def sparse_min_plus(a: Array, b: Array) -> Array:
    """The NumPy kernel, spared the rows and columns that are forbidden throughout."""
    if len(a) * b.size <= DENSE_ADDITIONS:
        return minplus.min_plus(a, b)
    rows, inner, columns = _allowed_rows(a), _allowed_rows(b), _allowed_rows(b.min(0))
    inner = inner[_allowed_rows(a.min(0)[inner])]
    if 2 * len(rows) * len(inner) * len(columns) > len(a) * len(b) * b.shape[1]:
        return minplus.min_plus(a, b)
    product = np.full((len(a), *b.shape[1:]), np.inf)
    if len(inner):
        product[rows[:, None], columns] = minplus.min_plus(a[rows].take(inner, 1), b[inner].take(columns, 1))
    return product


def _allowed_rows(table: Array) -> Array:
    return np.flatnonzero(table.min(tuple(range(1, table.ndim))) < np.inf)


class Contraction:
    """An einsum in the min-plus semiring. `left`, `right` and `out` label the axes of the operands and the result.

    Every table has one more axis, its last, for a batch. A dropped axis is in both operands, unless one operand has
    all the axes of the other. Get instances from `contraction`, which shares equal ones.
    """

    def __init__(self, left: Scope, right: Scope, out: Scope) -> None:
        self.left, self.right, self.out = left, right, out
        self.dropped = tuple(sorted({*left, *right} - {*out}))
        self.joint = self.dropped + out
        self._dropped_axes = tuple(range(len(self.dropped)))
        self._views = [_view(labels, self.joint) for labels in (left, right)]
        # The sum is larger than both operands only if each has an axis that the other lacks.
        self.is_product = bool(self.dropped and {*left} - {*right} and {*right} - {*left})
        if self.is_product:
            rows, columns = [a for a in left if a not in right], [a for a in right if a not in left]
            inner = self.dropped
            stacked = [a for a in out if a in left and a in right]
            self._groups = len(rows), len(inner)
            self._orders = _view(left, (*rows, *inner, *stacked))[0], _view(right, (*inner, *columns, *stacked))[0]
            self._product_order = _view((*rows, *columns, *stacked), out)[0]

    def __call__(self, left: Array, right: Array, min_plus: MinPlus) -> Array:
        if self.is_product:
            return self._product(left, right, min_plus)
        (left_order, left_index), (right_order, right_index) = self._views
        total: Array = np.add(
            left.transpose(left_order)[left_index], right.transpose(right_order)[right_index], order="C"
        )
        return np.minimum.reduce(total, self._dropped_axes) if self.dropped else total

    def _product(self, left: Array, right: Array, min_plus: MinPlus) -> Array:
        """Kept axes that both operands have join the batch, as in a batched matrix product."""
        rows, inner = self._groups
        left, right = left.transpose(self._orders[0]), right.transpose(self._orders[1])
        if left.shape[-1] < right.shape[-1]:
            left = left.repeat(right.shape[-1], -1)
        elif right.shape[-1] < left.shape[-1]:
            right = right.repeat(left.shape[-1], -1)
        depth, batch = prod(right.shape[:inner]), prod(left.shape[rows + inner :])
        product = min_plus(
            np.ascontiguousarray(left).reshape(-1, depth, batch), np.ascontiguousarray(right).reshape(depth, -1, batch)
        )
        return product.reshape(left.shape[:rows] + right.shape[inner:]).transpose(self._product_order)


def _view(labels: Scope, target: Scope) -> tuple[Scope, tuple[Any, ...]]:
    """The transposition, and then the index, that make a table broadcast along the axes `target`."""
    order = (*[labels.index(label) for label in target if label in labels], len(labels))
    return order, tuple([slice(None) if label in labels else None for label in target])


contraction = lru_cache(maxsize=1 << 14)(Contraction)
