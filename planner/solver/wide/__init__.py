"""Graphs too wide to eliminate, or whose usage varies over time. Importing the modules here imports Numba."""
