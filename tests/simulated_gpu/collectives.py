"""gloo carries the simulated GPU's tensors between ranks."""

from pathlib import Path

import torch.distributed as dist

from tests.simulated_gpu import library

_COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "gather_", "scatter_", "barrier", "send", "recv_"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "alltoall_", "alltoall_base_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)


def install():
    for name in _COLLECTIVES:
        library.load().gpu_run_on_host(b"c10d", name.encode())


def init_process_group(rank=0, ranks=1, rendezvous="rendezvous"):
    """The ranks meet through a file."""
    dist.init_process_group("gloo", Path(rendezvous).absolute().as_uri(), rank=rank, world_size=ranks)
