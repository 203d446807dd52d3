"""Puts veRL's training workers, on two simulated GPUs, through faults and the plugin's other calls."""

import contextlib
import gc
import logging
import logging.handlers

import torch
from torch.distributed import get_rank
from transformers import AutoConfig

from tests import simulated_gpu
from tests.engines.programs.gpu_ranks import on_ranks, run_the_head_in_torch
from tests.fixtures.served import Decoder
from tests.fixtures.verl_worker import Trainer, launch_config
from tests.simulated_gpu.kernels import without_mixed_mm
from tim_adapters.verl.actor import alignment, live, loss, sync_tap
from tim_adapters.verl.fields import SETS_FIELD
from tim_adapters.verl.launch import prepare
from tim_plugin import TimError, generate, make_exact
from tim_plugin.doctor.live.sides import Job, Line
from tim_plugin.guard.weights import fused_sums
from tim_plugin.guard.weights.collector import Collector
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.hf.loading import load_model
from tim_plugin.hf.routers import find_routers
from tim_plugin.hf.structure import find_head
from tim_plugin.log import logger
from tim_plugin.serve.log_probs import token_log_probs

LENGTHS = (9, 6, 12, 8)
# Two micro-batches, and weights that stay as they are.
SHARED = "@actor.ppo_max_token_len_per_gpu=20 @actor.optim.lr=0 @actor.optim.weight_decay=0"
HEAD_ALONE = "+tim=auto ++tim.routing_replay=false ++tim.match_quantization=false"


def build(line, installs=True, **options):
    trainer = Trainer("moe", f"{SHARED} {line}", **options)
    if trainer.tim and installs:
        trainer.install()
    return trainer, trainer.rows(LENGTHS)


def step(trainer, rows):
    found = {"log_probs": trainer.recompute(rows), "grad_norm": trainer.update(rows)}
    return found | {"sums": trainer.drain()}


def listen():
    handler = logging.handlers.BufferingHandler(100)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    return handler.buffer


def is_megatron(trainer):
    return trainer.backend.engine_config.strategy == "megatron"


def submodule(trainer, ending):
    return next(module for name, module in trainer.backend.module[0].named_modules() if name.endswith(ending))


def stock(line):
    trainer, rows = build(line, has_reference=True)
    return step(trainer, rows) | {"reference": trainer.reference(rows)}


def faults(line):
    """One worker, through each fault in turn."""
    warnings = listen()
    trainer, rows = build(f"{line} +tim=auto", has_reference=True)
    routes = list(rows["routed_experts"])
    found = {"features": sorted(trainer.tim.implied), "healthy": step(trainer, rows)}
    found["reference"] = trainer.reference(rows)
    found["diagnosis"] = diagnose(trainer, rows)
    found["fingerprints"] = fingerprints(trainer)
    fail_second_micro_batch(trainer, rows)
    found["failed pass"] = trainer.drain()
    found["after it"] = step(trainer, rows)

    def with_routes(changed):
        return step(trainer, rows | {"routed_experts": changed})

    blank = [torch.full_like(row, -1) for row in routes]
    found["blank routes"] = with_routes(blank)
    found["no routes"] = step(trainer, {name: row for name, row in rows.items() if name != "routed_experts"})
    found["another top-k"] = with_routes([row[..., :1] for row in routes])
    found["a blank row"] = with_routes([blank[0], *routes[1:]])
    found["an unknown expert"] = with_routes([routes[0] + trainer.layout.experts, *routes[1:]])
    found["a short row"] = with_routes([routes[0][:3], *routes[1:]])
    found["healthy again"] = step(trainer, rows)
    with broken_router(trainer) if get_rank() == 1 else contextlib.nullcontext():
        trainer.update(rows)
    trainer.drain()
    found["after a broken router"] = step(trainer, rows)
    found["warnings"] = [record.getMessage() for record in warnings]
    for _ in range(2):
        alignment.uninstall(trainer.process)
    found["uninstalled"] = step(trainer, rows) | {"reference": trainer.reference(rows)}
    return found


def diagnose(trainer, rows):
    def call(*args):
        reply = live.call(trainer.process, trainer.layout, *args)
        assert not (reply.error or reply.refusal), reply
        return reply.answer

    ids, routes = rows["input_ids"][2], rows["routed_experts"][2]
    lines = [Line(ids, torch.arange(4), routes)]
    found = {"settings": call("settings")}
    for name, options in {"alone": {}, "together": {"together": True}, "shaken": {"tap": "shake", "size": 0.1}}.items():
        scores = call("run", Job(lines, 1.0, **options))
        found[name] = scores.log_probs[0][1:] if scores and scores.log_probs else None
    hidden = torch.ones(3, trainer.backend.model_config.hf_config.hidden_size)
    found["projected"] = call("project", hidden)
    trainer.drain()
    return found


def fingerprints(trainer):
    """Of a sync's tensors: the guard's on the device, and the host's own. The first rank alone takes them."""
    if get_rank():
        list(trainer.backend.get_per_tensor_param()[0])
        return None
    sync_tap.start(trainer.process, "bfloat16")
    on_host = Collector([torch.bfloat16], spares=True)
    for name, values in trainer.backend.get_per_tensor_param()[0]:
        on_host.add(name, values.cpu())
        kernel = fused_sums.checked_kernel(values.device, values.dtype, (torch.bfloat16,))
    on_device, _ = sync_tap.take_sent(trainer.process)
    return {"device": on_device.to_bytes(), "host": Fingerprint(on_host.read()).to_bytes(), "fused": bool(kernel)}


def fail_second_micro_batch(trainer, rows):
    """On both ranks alike, and before the model's first collective."""
    calls = []

    def run_out(*_):
        calls.append(None)
        if len(calls) == 2:
            with simulated_gpu.limited(0):
                torch.empty(1, device="cuda")

    model = trainer.backend.module[0] if is_megatron(trainer) else trainer.backend.module
    with model.register_forward_pre_hook(run_out, prepend=True), contextlib.suppress(torch.OutOfMemoryError):
        trainer.recompute(rows)
        raise AssertionError("the pass did not fail")


@contextlib.contextmanager
def broken_router(trainer):
    """One that picks its experts where no replay sees it, as a fused kernel does."""
    if is_megatron(trainer):
        submodule(trainer, "layers.1.mlp.router").router_replay = None
    else:
        router = find_routers(trainer.backend.module).routers[-1].module
        router.forward = unobserved(router.forward)
    yield


def unobserved(function):
    def call(*args):
        with torch._C.DisableTorchFunction():
            return function(*args)

    return call


def rounded_head(line):
    """On one rank, something rounds the logits. Stock's are rounded already."""
    trainer, rows = build(f"{line} {HEAD_ALONE}")
    if get_rank() == 1 and is_megatron(trainer):
        submodule(trainer, "output_layer").register_forward_hook(lambda _, __, output: (output[0].bfloat16(), None))
    elif get_rank() == 1:
        find_head(trainer.backend.module).register_forward_hook(lambda _, __, logits: logits.bfloat16())
    return {"first": trainer.recompute(rows), "next": step(trainer, rows)}


def waits(line):
    """How often the host waits for the device in the recompute and the update of one micro-batch."""
    trainer, rows = build(f"{line} @model.path=deep @actor.ppo_max_token_len_per_gpu={sum(LENGTHS)}")
    step(trainer, rows)  # with the checks that run once
    assert (SETS_FIELD in rows) == ("top_p" in line)
    counts = []
    for call in (trainer.recompute, trainer.update):
        with simulated_gpu.measured() as usage:
            call(rows)
        counts.append(usage.waits)
    return counts


def logit_bytes(line):
    """The peak of one micro-batch, in bytes for each logit of this rank's shard, on a model that is nearly all head."""
    run_the_head_in_torch()
    lengths = (128, 128)
    settings = f"@model.path=wide @actor.ppo_max_token_len_per_gpu={sum(lengths)} @actor.entropy_coeff=0.01"
    trainer, _ = build(f"{line} {settings}")
    rows = trainer.rows(lengths)
    step(trainer, rows)  # for the optimizer's state
    config = trainer.backend.tf_config
    shards = config.tensor_model_parallel_size * config.context_parallel_size
    logits = sum(lengths) * trainer.backend.model_config.hf_config.vocab_size / shards

    def peak(call, **options):
        gc.collect()
        with simulated_gpu.measured() as usage:
            call(rows, **options)
        return usage.added / logits

    calls = {"recompute": trainer.recompute, "update": trainer.update}
    return {
        (name, entropy): peak(calls[name], calculate_entropy=entropy) for name in calls for entropy in (False, True)
    }


def no_mixed_product(line):
    with without_mixed_mm():
        trainer, rows = build(f"{line} {HEAD_ALONE}")
        return {"before the rollout": trainer.drain(), "next": step(trainer, rows)}


def failed_install(line):
    """`install` has reached only one rank. After `uninstall`, both get it."""
    trainer, rows = build(f"{line} +tim=auto", installs=False)
    loss.install(trainer.process, trainer.block)
    if get_rank() == 0:
        trainer.install()
    alignment.uninstall(trainer.process)
    found = {"uninstalled": step(trainer, rows)}
    trainer.install()
    return found | {"installed again": step(trainer, rows)}


def bad_sets(line):
    """A step with each row's sets, with the first row's out of step, and with none."""
    trainer, rows = build(f"{line} @rollout.top_p=0.9 +tim=auto")
    sets = rows.pop(SETS_FIELD)
    variants = {"healthy": {SETS_FIELD: sets}, "out of step": {SETS_FIELD: [sets[1], *sets[1:]]}, "none": {}}
    return {name: step(trainer, rows | fields) for name, fields in variants.items()}


def refusal(line):
    trainer, rows = build(line)
    del rows["routed_experts"]
    try:
        trainer.recompute(rows)
    except TimError as error:
        return str(error)


def exact(line):
    """The built-in engine's log-probs and the trainer's, both from the Triton kernels."""
    model = load_model("moe", torch.float32, "cuda")
    make_exact(model)
    [trajectory] = generate(model, [[5, 6]], 3)
    trainer, _ = build(f"{line} +tim=exact +@actor.fsdp_config.mixed_precision.param_dtype=fp32")
    rows = trainer.rows([len(trajectory)]) | {"input_ids": [torch.as_tensor(trajectory.token_ids)]}
    found = {"engine": trajectory.rollout_log_probs[2:], "trainer": trainer.recompute(rows)[1:].tolist()}
    return found | served(model, torch.as_tensor(trajectory.token_ids, device="cuda"))


@torch.no_grad()
def served(model, ids):
    """The model of vLLM and SGLang decodes the same tokens: its log-probs."""
    decoder = Decoder.of(AutoConfig.from_pretrained("moe"), torch.float32, ids.device, 1, len(ids))
    decoder.model.load_weights(model.state_dict().items())
    inputs = [(ids[place, None], ids.new_full((1,), place), decoder.table) for place in range(len(ids) - 1)]
    logits = torch.cat([decoder.step(*step) for step in inputs])
    return {"served": token_log_probs(logits, ids[1:, None])[1:, 0].tolist()}


def chosen(model, line):
    return sorted(prepare(launch_config(model, f"{line} +tim=auto")).implied)


if __name__ == "__main__":
    gc.freeze()
    jobs = torch.load("input.pt")
    results = {
        name: on_ranks(globals()[function], *args, ranks=ranks) for name, (function, ranks, *args) in jobs.items()
    }
    torch.save(results, "output.pt")
