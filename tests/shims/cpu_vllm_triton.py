"""Lets vLLM use Triton under its interpreter, which needs no driver."""

import os


def install(importing):
    if os.environ.get("TRITON_INTERPRET") == "1":
        import triton.language as tl
        from triton.language.extra import libdevice

        importing.HAS_TRITON = True
        # The V2 runner's sampler calls this, and the interpreter has no libdevice.
        libdevice.log1p = lambda values: tl.log(1 + values.to(tl.float64)).to(values.dtype)
