"""Runs the cases in ./input.pt through veRL's Megatron engine and Megatron-Bridge, on two ranks."""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
import verl.models.mcore.bridge  # noqa: F401 (once, before the fork)
from verl.models.mcore import model_forward_fused
from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy
from verl.utils.megatron.tensor_parallel import vocab_parallel_log_probs_from_logits
from verl.utils.megatron_utils import unwrap_model
from verl.workers.config import MtpConfig

from tests.engines.programs.megatron_alignment import (
    BOTH,
    TopKRouter,
    batch,
    built,
    log_probs,
    modules,
    observe,
    score,
    summed_log_probs,
    whole,
)
from tests.engines.trainer_stacks import GPU_FUSIONS
from tim_adapters.verl.actor.megatron import install
from tim_plugin import TimError
from tim_plugin.data.routes import RouteLayout


def bridged(model, layout, transformer=None, options=None, **settings):
    options = dict(options or {})
    if "mtp" in options:
        options["mtp"] = MtpConfig(**options["mtp"])
    transformer = dict.fromkeys(GPU_FUSIONS, False) | {"moe_router_load_balancing_type": "none"} | (transformer or {})
    return built(model, layout, transformer=transformer, options=options, vanilla_mbridge=False, **settings)


def watch_fused_kernel(errors):
    """Adds to `errors` how far each call's log-probs are from float64 on the same hidden states."""

    def watched(hidden, weight, labels, *options):
        output = linear_cross_entropy(hidden, weight, labels, *options)
        logits = hidden.detach().flatten(0, 1).double() @ whole(weight).double().T
        errors.append(
            float((output[0].detach() - logits.log_softmax(-1).gather(1, labels.view(-1, 1))[:, 0]).abs().max())
        )
        return output

    model_forward_fused.linear_cross_entropy = watched


def joined_gradient(weight):
    """Megatron-FSDP cuts a weight unevenly, and leaves some ranks none of it."""
    parts = [None, None]
    dist.all_gather_object(parts, None if weight.grad is None else weight.grad.to_local().cpu())
    return torch.cat([part for part in parts if part is not None])


def gradients(engine):
    """Of the routers, by layer, and of the head."""
    found = {}
    for chunk in unwrap_model(engine.module):
        text = getattr(chunk, "language_model", chunk)
        found |= {each.layer_number - 1: each.weight for each in text.decoder.modules() if isinstance(each, TopKRouter)}
        if text.post_process:
            found["head"] = text.output_layer.weight
    if engine.engine_config.use_megatron_fsdp:
        return {name: joined_gradient(weight) for name, weight in found.items()}
    found = {name: weight.main_grad.clone() for name, weight in found.items() if weight.requires_grad}
    return {name: whole(gradient) if name == "head" else gradient for name, gradient in found.items()}


def train(model, layout, inputs, size=2, **settings):
    watch_fused_kernel(fused_errors := [])
    with bridged(model, layout, **settings) as engine:
        handle = install(engine, BOTH, layout, is_reference=False)
        result = {"scored": observe(engine, batch(inputs, size)) | {"counts": handle.drain()}}
        result["scored"]["head_errors"] += fused_errors
        with engine.train_mode():
            output = engine.forward_backward_batch(batch(inputs, size), summed_log_probs)
            result["trained"] = {"log_probs": log_probs(output), "counts": handle.drain()}
            result["gradients"] = gradients(engine)
            result["routers"] = sum(isinstance(module, TopKRouter) for module in modules(engine))
        if engine.peft_cls:
            with engine.disable_adapter():
                result["reference"] = observe(engine, batch(inputs))
    return result


def rounding_kernel(layout, inputs):
    def rounded(hidden, weight, labels, *_):
        log_probs = vocab_parallel_log_probs_from_logits((hidden.flatten(0, 1) @ weight.T).float(), labels.flatten())
        return log_probs, log_probs

    model_forward_fused.linear_cross_entropy = rounded
    with bridged("glm", layout, use_fused_kernels=True) as engine:
        install(engine, BOTH, layout, is_reference=False)
        try:
            score(engine, batch(inputs))
        except TimError as error:
            return str(error)


def main(rank):
    dist.init_process_group("gloo", Path("rendezvous").absolute().as_uri(), rank=rank, world_size=2)
    cases, layouts, inputs = torch.load("input.pt")
    layouts = {model: RouteLayout(**layout) for model, layout in layouts.items()}
    results = {name: train(model, layouts[model], inputs[model], **changes) for name, (model, changes) in cases.items()}
    results["rounding kernel"] = rounding_kernel(layouts["glm"], inputs["glm"])
    torch.save(results, f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
