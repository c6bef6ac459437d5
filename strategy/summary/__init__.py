"""What users read from a plan: one screen of text, or plain data."""

from strategy.summary.data import as_dict
from strategy.summary.screen import as_text

__all__ = ["as_dict", "as_text"]
