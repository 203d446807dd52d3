"""The kernels themselves: C for a CPU, and Triton for a GPU."""
