"""Exact mode on the shape of Qwen3-1.7B."""

from benchmarks.gpu.exact_model import steps

STEPS = steps(lambda sizes: sizes.dense)
