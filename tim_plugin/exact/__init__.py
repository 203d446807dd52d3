"""Exact mode: kernels whose result for a token depends on nothing else in the batch."""
