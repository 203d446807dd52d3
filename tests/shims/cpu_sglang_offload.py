"""SGLang 0.5.12 imports the kernels that move its cache to the host, even on a CPU."""

import sys

from cpu_sglang_kernels import Names


def install(_pool):
    sys.modules.setdefault("sgl_kernel.kvcacheio", Names("sgl_kernel.kvcacheio"))
