"""The ways in which a model becomes a `Graph`."""
