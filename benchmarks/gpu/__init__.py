"""Checks and timings for a GPU machine that has only torch, transformers and Triton. See docs/contributing.md."""
