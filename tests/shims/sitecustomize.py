"""Python imports this at start-up, so the shims reach Ray's workers and the engines' own subprocesses alike.

Each shim loads only in the processes that import its target.
"""

import functools
import gc
import importlib
import os

import address_log
import engine_shims
import fork_server
import wrapt

_SHIMS = {
    "triton.runtime.interpreter": "cpu_triton",
    "megatron.core.safe_globals": "cpu_megatron_storage",
    "megatron.core.models.gpt.gpt_layer_specs": "cpu_megatron_layers",
    "megatron.core.ssm.gated_delta_net": "cpu_megatron_delta_net",
    "megatron.bridge.diffusion": "cpu_megatron_bridge",
    "mbridge.core.util": "cpu_mbridge",
    "torchvision.extension": "cpu_torchvision",
    "transformers.models.idefics3.image_processing_idefics3": "single_tile",
    "transformers.models.idefics3.image_processing_pil_idefics3": "single_tile",
    **engine_shims.SHIMS,
}
# For Megatron under Ray, where veRL's CPU platform sends the weights to an engine that has no device.
_WITHOUT_GPU = {"megatron.core": "cpu_megatron_cuda", "verl.workers.engine.megatron.utils": "cpu_verl_megatron"}


def _install(shim, target):
    importlib.import_module(shim).install(target)


gc.set_threshold(100_000)  # at the default of 700, a fifth of the time of the imports goes to collecting nothing
address_log.install()
if os.environ.get("TIM_TEST_SIMULATED_GPU"):
    importlib.import_module("tests.simulated_gpu").install()
else:
    _SHIMS |= _WITHOUT_GPU
for target, shim in _SHIMS.items():
    wrapt.register_post_import_hook(functools.partial(_install, shim), target)
fork_server.install()
