"""Runs a function on several simulated GPUs, with a process for each."""

import os
import tempfile
from pathlib import Path

import torch
import torch.multiprocessing

from tests.simulated_gpu.collectives import init_process_group
from tim_plugin.align import head_passes


def run_the_head_in_torch():
    """At a large vocabulary, its kernels take Triton's interpreter minutes. torch's passes need no less memory."""
    head_passes.checked_kernels = lambda _: head_passes


def on_ranks(function, *args, ranks=2):
    """What `function(*args)` returns on each rank. The processes are new, since veRL patches classes for good."""
    import verl.models.mcore.bridge  # noqa: F401 (once, before the forks)

    with tempfile.TemporaryDirectory() as folder:
        arguments = (ranks, Path(folder), function, args)
        torch.multiprocessing.start_processes(_rank, arguments, ranks, start_method="fork")
        return [torch.load(Path(folder, str(rank)), "cpu", weights_only=False) for rank in range(ranks)]


def _rank(rank, ranks, folder, function, args):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    init_process_group(rank, ranks, folder / "rendezvous")
    torch.save(function(*args), folder / str(rank))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
