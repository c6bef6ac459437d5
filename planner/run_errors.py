"""How far predictions lie from measured runs, as tables whose first row is the header."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from planner.runs import Run

LEAST_RANKED = 10  # runs in a sweep


def _grouped(
    runs: Sequence[Run], predicted: Sequence[float], measured: Sequence[float | None], label: Callable[[Run], str]
) -> dict[str, list[tuple[float, float]]]:
    groups = defaultdict(list)
    for run, ours, theirs in zip(runs, predicted, measured, strict=True):
        if theirs is not None:
            groups[label(run)].append((ours, theirs))
    return groups


def error_table(runs: Sequence[Run], predicted: Sequence[float], measured: Sequence[float | None]) -> list[list[str]]:
    """By source, and for all."""
    groups = _grouped(runs, predicted, measured, lambda run: run.source or "(none)")
    parts = list(groups.items())
    if len(parts) > 1:
        parts.append(("all", [pair for pairs in groups.values() for pair in pairs]))
    rows = [["source", "runs", "mean error", "median", "lowest", "highest"]]
    for source, pairs in parts:
        errors = np.array([ours / theirs - 1 for ours, theirs in pairs])
        figures = f"{np.abs(errors).mean():.1%}", f"{np.median(np.abs(errors)):.1%}"
        rows.append([source, str(len(errors)), *figures, f"{errors.min():+.1%}", f"{errors.max():+.1%}"])
    return rows


def rank_correlation(first: Sequence[float], second: Sequence[float]) -> float:
    """Spearman's. Ties share their mean rank, and values that all tie correlate with nothing."""
    ranks = [
        np.searchsorted(np.sort(one), one, "left") + np.searchsorted(np.sort(one), one, "right")
        for one in (first, second)
    ]
    return float(np.corrcoef(ranks[0], ranks[1])[0, 1]) if all(np.ptp(one) for one in ranks) else 0.0


def ranking_table(runs: Sequence[Run], seconds: Sequence[float]) -> list[list[str]]:
    """For each large sweep, how well it is ordered, and how much slower the predicted best ran than the best."""
    rows, correlations = [["sweep", "runs", "rank correlation", "loss from the pick"]], []
    for sweep, pairs in _grouped(runs, seconds, [run.step_seconds for run in runs], lambda run: run.sweep).items():
        if sweep and len(pairs) >= LEAST_RANKED:
            ours, theirs = zip(*pairs, strict=True)
            correlations.append(rank_correlation(ours, theirs))
            loss = theirs[int(np.argmin(ours))] / min(theirs) - 1
            rows.append([sweep, str(len(pairs)), f"{correlations[-1]:.2f}", f"{loss:.1%}"])
    return [*rows, ["mean", "", f"{np.mean(correlations):.2f}", ""]] if len(correlations) > 1 else rows
