"""Measures each rank's peak bytes in the cases named on the command line, under stock veRL and under `auto`."""

import gc
import json
import sys
from pathlib import Path

import torch
from verl.utils.experimental.torch_functional import FusedLinearForPPO

from tests import simulated_gpu
from tests.engines.peak_memory import CASES, MODELS, SCALE
from tests.engines.programs.gpu_ranks import on_ranks, run_the_head_in_torch
from tests.fixtures.verl_worker import Trainer
from tim_adapters.verl import plan
from tim_adapters.verl.actor import sync_tap
from tim_adapters.verl.engines.known import sync_scheme
from tim_adapters.verl.settings import Launch
from tim_plugin.align import head, head_log_probs, logit_blocks
from tim_plugin.guard.weights import device_sums, fused_sums
from tim_plugin.hf import quantization

# The sizes of blocks, veRL's and ours, with the number of dimensions that each spans.
BLOCKS = (
    (head, "_BACKWARD_ROWS", 1),
    (head_log_probs, "_BLOCK_LOGITS", 2),
    (head_log_probs, "_MIN_ROWS", 1),
    (head_log_probs, "_TILE_ROWS", 1),
    (logit_blocks, "_BLOCK_LOGITS", 2),
    (quantization, "_CHUNK_ELEMENTS", 2),
    (device_sums, "_GPU_CHUNK", 2),
    (device_sums, "WAITING", 2),
    (fused_sums, "WAITING", 2),
)
ROWS_IN_A_MICRO_BATCH = 8
ARMS = {"stock": "", "auto": "+tim=auto"}


def scale_blocks():
    """Or one block would hold a whole tensor of the scaled model."""
    for module, name, dimensions in BLOCKS:
        setattr(module, name, getattr(module, name) // SCALE**dimensions)
    chunk, *others = FusedLinearForPPO.__init__.__defaults__
    FusedLinearForPPO.__init__.__defaults__ = (chunk // SCALE, *others)


def skip_fingerprint_arithmetic():
    """Its kernel allocates nothing, and would take Triton's interpreter longer than all the rest."""
    fused_sums.checked_kernel = lambda *_: lambda *_: None


def sync(trainer):
    """The trainer's side: each gathered tensor goes into veRL's bucket."""
    megabytes = trainer.config.actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes
    weights, _ = trainer.backend.get_per_tensor_param()
    bucket = torch.empty((megabytes << 20) // SCALE**2, dtype=torch.uint8, device="cuda")
    for _, values in weights:
        sent = values.flatten().view(torch.uint8)[: len(bucket)]
        bucket[: len(sent)] = sent
    if trainer.backend.is_param_offload_enabled:
        trainer.backend.to("cpu", model=True, optimizer=False, grad=False)
    if trainer.tim and torch.distributed.get_rank() == 0:
        assert sync_tap.take_sent(trainer.process)[0].entries


def measure(case, recipe):
    tokens = case.tokens // SCALE
    trainer = Trainer(case.model, f"{case.line} @actor.ppo_max_token_len_per_gpu={tokens} {recipe}")
    if trainer.tim:
        trainer.install()
        if torch.distributed.get_rank() == 0:
            sync_tap.start(trainer.process, "bfloat16", sync_scheme(Launch(trainer.config, trainer.tim)))
    length = tokens // ROWS_IN_A_MICRO_BATCH
    trainer.update(trainer.rows([8] * 4))  # for the optimizer's state
    rows = trainer.rows([length] * ROWS_IN_A_MICRO_BATCH * case.micro_batches)
    stages = {
        "recompute": lambda: trainer.recompute(rows),
        "update": lambda: trainer.update(rows),
        "sync": lambda: sync(trainer),
    }
    peaks = {}
    for stage, run in stages.items():
        gc.collect()
        with simulated_gpu.measured() as usage:
            run()
        peaks[stage] = usage.peak
    features = sorted(trainer.tim.implied) if trainer.tim else []
    planned = 0
    if trainer.tim:
        planned = plan.spared_logit_bytes(Launch(trainer.config, trainer.tim), MODELS[case.model].vocab_size)
    return {"peaks": peaks, "planned": planned, "features": features, "sums": trainer.drain()}


if __name__ == "__main__":
    scale_blocks()
    skip_fingerprint_arithmetic()
    run_the_head_in_torch()
    gc.freeze()
    found = {}
    for name in sys.argv[1:]:
        found[name] = {arm: on_ranks(measure, CASES[name], recipe) for arm, recipe in ARMS.items()}
        Path("peaks.json").write_text(json.dumps(found))
