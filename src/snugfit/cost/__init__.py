"""What a schedule costs: devices, the time and workspace of kernels, the optimizer, and the simulator."""
