"""Sampling sets, score centering, float32 routers and matched quantisation in veRL's Megatron engine."""

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch.utils._python_dispatch import TorchDispatchMode
from verl.utils import tensordict_utils as tu

from tests.engines.programs import megatron_alignment as harness
from tim_adapters.verl.actor.megatron import install
from tim_adapters.verl.fields import CENTRE_FIELDS
from tim_plugin import TimConfig
from tim_plugin.hf.quantization import built_in_scheme


def centred(model_output, data, **_):
    """With an advantage of -1, and a little entropy."""
    rows = model_output["log_probs"].unbind()
    if CENTRE_FIELDS[0] in model_output:
        rows = map(torch.sub, rows, model_output[CENTRE_FIELDS[0]].unbind())
    columns = zip(rows, model_output["entropy"].unbind(), data["loss_mask"].unbind(), strict=True)
    return sum(((row + 0.1 * entropy)[:-1] * mask[1:]).sum() for row, entropy, mask in columns), {}


class Activations(TorchDispatchMode):
    """Notes, for each matrix product of the forward pass, whether its input has few enough values to be FP8's."""

    def __init__(self):
        super().__init__()
        self.in_fp8 = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default and torch._C._current_graph_task_id() < 0 and args[0].numel():
            scaled = 448 * args[0].float() / args[0].float().abs().amax(-1, keepdim=True).clamp(min=1e-9)
            self.in_fp8.append(torch.allclose(scaled.to(torch.float8_e4m3fn).float(), scaled, rtol=0.01, atol=0.01))
        return func(*args, **kwargs or {})


def exported(engine, layers):
    """The weights that each layer multiplies by, under transformers' names, through the export that a sync uses."""
    saved = [(weight, weight.data.clone()) for weight in layers]
    for weight, values in layers.items():
        weight.data.copy_(values)
    found = {name: values.clone() for name, values in engine.bridge.export_weights(engine.module)}
    for weight, values in saved:
        weight.data.copy_(values)
    return found


def run(model, layout, inputs, draws, tim, quantization=None, **settings):
    tim, used, router_types = TimConfig.model_validate(tim), {}, set()
    with harness.built(model, layout, **settings) as engine:
        scheme = built_in_scheme(quantization, torch.bfloat16) if quantization else None
        install(engine, tim, layout, is_reference=False, sets=bool(tim.sampling_replay), scheme=scheme)
        data = harness.batch(inputs)
        tu.assign_non_tensor(data, temperature=0.7, calculate_entropy=True, **draws)
        for module in harness.modules(engine):
            if isinstance(module, TopKRouter):
                module.register_forward_pre_hook(lambda router, args: router_types.add(router.gating(args[0]).dtype))
            for slot in getattr(vars(module).get("forward"), "tim_patches", {}).values():
                layer = slot.state[0]
                used |= {getattr(module, name): layer.round_weight(getattr(module, name).data) for name in layer.names}
        with engine.train_mode(), Activations() as activations:
            output = engine.forward_backward_batch(data, centred)
            found = {"log_probs": harness.log_probs(output), "gradients": harness.gradients(engine)}
            first = next(module for module in harness.modules(engine) if hasattr(module, "linear_proj")).linear_proj
            found["projection"] = harness.whole(first.weight.main_grad.T.contiguous()).T.clone()
        return found | {
            "inputs_in_fp8": activations.in_fp8,
            "weights": exported(engine, used),
            "router_types": router_types,
        }
