"""A live diagnosis's passes in veRL's training workers on simulated GPUs: their memory, and running out of it."""

import contextlib
import gc

import torch
from torch.distributed import get_rank, get_world_size

from tests import simulated_gpu
from tests.engines.programs.gpu_ranks import on_ranks, run_the_head_in_torch
from tests.fixtures.verl_worker import Trainer
from tim_adapters.verl.actor import live
from tim_plugin.doctor.live.sides import Job, Line
from tim_plugin.hf.structure import plain_modules

LENGTHS = (48, 30, 64, 40)
# Several micro-batches, and weights that stay as they are.
SHARED = "+tim=auto @actor.ppo_max_token_len_per_gpu=128 @actor.optim.lr=0 @actor.optim.weight_decay=0"
JOBS = {"alone": {}, "together": {"together": True, "repeats": 2}, "shaken": {"tap": "shake", "size": 0.01}}


@contextlib.contextmanager
def running_out(trainer, ending, ranks):
    """In the module whose name has this ending, from its second call on."""
    calls = []

    def run_out(*_):
        calls.append(None)
        if len(calls) > 1 and get_rank() in ranks:
            with simulated_gpu.limited(0):
                torch.empty(1, device="cuda")

    model = trainer.backend.module
    modules = plain_modules(model[0] if isinstance(model, list) else model)
    with next(module for name, module in modules.items() if name.endswith(ending)).register_forward_pre_hook(run_out):
        yield


def diagnosed(line, faults):
    """`faults` has a module's name, and whether all ranks fail there or only the last."""
    trainer = Trainer("moe", f"{SHARED} {line}")
    trainer.install()
    rows = trainer.rows(LENGTHS)
    lines = [Line(ids, torch.arange(4)) for ids in rows["input_ids"]]

    def step():
        return {"log_probs": trainer.recompute(rows), "grad_norm": trainer.update(rows)}

    def call(*args):
        return live.call(trainer.process, trainer.layout, *args)

    step()  # the first makes the optimizer's state
    with simulated_gpu.measured() as stepping:
        found = {"healthy": step()}
    hidden = torch.ones(64, trainer.backend.model_config.hf_config.hidden_size, dtype=torch.bfloat16)
    with simulated_gpu.measured() as diagnosing:
        replies = [call("run", Job(lines, 1.0, **options)) for options in JOBS.values()]
        replies.append(call("project", hidden))
    found["errors"] = [reply.error for reply in replies if reply.error]
    found["peaks"] = diagnosing.peak, stepping.peak

    for ending, on_all in faults:
        for name, options in JOBS.items():
            with running_out(trainer, ending, range(get_world_size()) if on_all else [get_world_size() - 1]):
                reply = call("run", Job(lines, 1.0, **options))
            found[ending, name] = reply.error, reply.is_intact
        found[ending] = step()
    found["turned off"] = [name for name in trainer.drain() if name.startswith("off/")]
    return found


if __name__ == "__main__":
    run_the_head_in_torch()
    gc.freeze()
    cases = torch.load("input.pt")
    results = {name: on_ranks(diagnosed, line, faults, ranks=ranks) for name, (line, ranks, faults) in cases.items()}
    torch.save(results, "output.pt")
