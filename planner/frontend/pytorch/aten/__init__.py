"""ATen operators in terms of NumPy and `planner.nn`."""

from planner.frontend.pytorch.aten import images, indexing, layers, noise, pointwise, reductions, shapes  # noqa: F401 - they register
from planner.frontend.pytorch.aten.table import TABLE, apply, entry_for

__all__ = ["TABLE", "apply", "entry_for"]
