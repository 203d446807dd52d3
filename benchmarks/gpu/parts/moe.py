"""Exact mode on the shape of a few layers of Qwen3-30B-A3B."""

from benchmarks.gpu.exact_model import steps

STEPS = steps(lambda sizes: sizes.moe)
