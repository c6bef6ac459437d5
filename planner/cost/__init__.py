"""What work costs: prices of kernels and collectives, and the simulator that adds them up."""
