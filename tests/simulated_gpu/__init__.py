"""A real `cuda:0` for a torch that was built without CUDA. Its memory is the host's, and CPU kernels compute.

A process gets it from `install()`, or from the stack `SIMULATED_GPU`, whose variable the shims read. It has device
checks, CUDA's autocast, autograd's device thread and a memory meter. docs/contributing.md has its limits.
"""

import importlib
import sys

import wrapt

from tests.simulated_gpu import library
from tests.simulated_gpu.meter import limited, measured

__all__ = ["install", "limited", "measured"]

# What a package does on a GPU through compiled code of its own, under the module whose import replaces it.
_PACKAGES = {"megatron.core": "megatron_core", "triton.runtime.interpreter": "triton_interpreter"}


def install():
    """Before torch is imported, since torch asks only once whether there is a device."""
    if "tests.simulated_gpu.runtime" in sys.modules:
        return
    if "torch" in sys.modules:
        raise RuntimeError("the simulated GPU has to be installed before torch is imported")
    library.load()
    for name in ("runtime", "kernels", "collectives"):
        _install(name)
    for target, name in _PACKAGES.items():
        wrapt.register_post_import_hook(lambda _, name=name: _install(name), target)


def _install(name):
    importlib.import_module(f"{__name__}.{name}").install()
