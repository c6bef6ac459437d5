"""Runs a lowered program: one interpreter for each rank, over a table of kernels and a transport."""
