"""Lets vLLM use Triton under its interpreter, which needs no driver."""

import os


def install(importing):
    if os.environ.get("TRITON_INTERPRET") == "1":
        importing.HAS_TRITON = True
