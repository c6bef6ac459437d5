"""Fits positive constants to timings. Errors are relative, and outliers count linearly."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_NUDGE = 0.02
_LONGEST_STEP = 1.0  # in the logarithm of a constant
_OUTLIER = 0.05
_PRIOR = 0.01  # keeps a constant that the timings say nothing about where it started


def linearized(predict: Callable[[dict[str, float]], Any], at: Mapping[str, float]) -> tuple[Floats, Floats]:
    """The logarithms of the predictions, and their slopes in the logarithm of each constant as [timing, constant]."""
    logs = np.log(predict(dict(at)))
    nudged = [np.log(predict({**at, name: value * np.exp(_NUDGE)})) for name, value in at.items()]
    return logs, (np.stack(nudged, axis=1) - logs[:, None]) / _NUDGE


def improved(at: Mapping[str, float], errors: Floats, slopes: Floats, weights: Any = 1) -> dict[str, float]:
    """One Gauss-Newton step, from the logarithms of predicted over measured."""
    errors, slopes = errors * weights, slopes * np.reshape(weights, (-1, 1))
    step = np.zeros(len(at))
    for _ in range(20):
        weighted = slopes.T / np.hypot(1, (errors + slopes @ step) / _OUTLIER)
        step = -np.linalg.solve(weighted @ slopes + _PRIOR**2 * np.eye(len(at)), weighted @ errors)
    step /= max(1, np.abs(step).max() / _LONGEST_STEP)
    return {name: float(value * np.exp(change)) for (name, value), change in zip(at.items(), step, strict=True)}


def fit(
    start: Mapping[str, float],
    predict: Callable[[dict[str, float]], Any],
    measured: Any,
    weights: Any = 1,
    rounds: int = 12,
) -> dict[str, float]:
    """The constants, to three digits."""
    found = dict(start)
    for _ in range(rounds):
        logs, slopes = linearized(predict, found)
        found = improved(found, logs - np.log(measured), slopes, weights)
    return {name: float(f"{value:.3g}") for name, value in found.items()}
