"""Chooses a plan. `docs/search.md` states the space that is searched and what the reported gap bounds."""
