"""Checks that a plan, built by hand or read from a file, is one that can be lowered and run."""

from strategy.validation.plan import validate

__all__ = ["validate"]
