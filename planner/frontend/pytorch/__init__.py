"""PyTorch modules and `.pt2` files as graphs. Importing a module of this package imports PyTorch."""
