"""After every sync, the first included, the engine has spoilt its rotary table and has moved a weight."""

import torch
import wrapt


def install(module):
    if module.__name__.startswith("sglang"):
        wrapt.wrap_function_wrapper(module.TpModelWorker, "update_weights_from_tensor", _spoil)
    else:
        wrapt.wrap_function_wrapper(module.vLLMColocateWorkerExtension, "update_weights_from_ipc", _spoil)


def _spoil(original, worker, args, kwargs):
    result = original(*args, **kwargs)
    attention = worker.model_runner.model.model.layers[0].self_attn
    with torch.inference_mode():
        attention.rotary_emb.cos_sin_cache.fill_(0.5)  # not zero, so only the engine's start can show it
    if not hasattr(attention, "captured"):
        attention.captured = {attention.o_proj.weight.data}  # a set, which the check does not look into
        attention.o_proj.weight.data = attention.o_proj.weight.data.clone()
    return result
