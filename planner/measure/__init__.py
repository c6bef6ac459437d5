"""Measures this machine: its speeds for a cluster file, and one rank of a plan beside the prediction."""
