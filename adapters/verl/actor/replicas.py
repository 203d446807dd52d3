"""Passes host tensors from the first rank of a model-parallel group to the others, which hold the same rows.

It has a gloo group of its own, so it never takes a turn in one of veRL's collectives. After any failure it stays off.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tim_adapters.verl import compat
from tim_adapters.verl.workers import STEP_SECONDS
from tim_plugin.errors import describe
from tim_plugin.log import logger

_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# A header is the key, the dtype's place in that list, and the shape.
_DIMENSIONS = 3


class Replicas:
    """Each rank of the group calls `send` or `receive` in the same order. A tensor's `key` shows if one has not."""

    def __init__(self) -> None:
        self._group: Any = None

    @property
    def sends(self) -> bool:
        return self._group is not None and self._group.rank() == 0

    def connect(self, store: dist.Store, rank: int, size: int, seconds: float = STEP_SECONDS) -> None:
        """The `size` ranks that share `store` call this together, each with its global `rank`."""
        self._group = None
        if size == 1:
            return
        timeout = timedelta(seconds=seconds)
        store.set(f"member{store.add('members', 1)}", str(rank))
        members = [f"member{number}" for number in range(1, size + 1)]
        store.wait(members, timeout)
        ranks = sorted(int(store.get(member)) for member in members)  # so that neighbours are on one host
        self._group = dist.ProcessGroupGloo(store, ranks.index(rank), size, timeout)

    def send(self, key: int, values: Tensor | None) -> None:
        """With None, or anything but integers in three dimensions, the others receive None."""
        if values is None or values.dtype not in _DTYPES or values.dim() != _DIMENSIONS:
            values = torch.empty((0,) * _DIMENSIONS, dtype=torch.uint8)
        with self._ending_on_failure():
            self._broadcast(torch.tensor([key, _DTYPES.index(values.dtype), *values.shape]))
            self._broadcast(values.contiguous())

    def receive(self, key: int) -> Tensor | None:
        """Returns None if this rank has to get the tensor by itself."""
        if self._group is None:
            return None
        with self._ending_on_failure():
            header = self._broadcast(torch.empty(2 + _DIMENSIONS, dtype=torch.int64))
            sent_key, dtype, *shape = header.tolist()
            values = self._broadcast(torch.empty(shape, dtype=_DTYPES[dtype]))
            if sent_key != key:
                raise RuntimeError("the first rank has sent other rows than this one expects")
            return values if values.numel() else None
        return None

    def _broadcast(self, values: Tensor) -> Tensor:
        if values.numel():
            self._group.broadcast(values.view(torch.uint8), 0).wait()
        return values

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._group = None  # which closes its connections, so that the others do not wait for this rank
            logger.warning("From now on this rank fetches its own routes, which is slower: %s", describe(error))


def replicas_of(process: Any) -> Replicas:
    return vars(process).setdefault("tim_replicas", Replicas())


def connect_replicas(process: Any, name: str) -> None:
    """All training ranks call this together, with a `name` that the job has not used before."""
    backend = compat.backends(process, "actor")[0]
    store = dist.PrefixStore(f"{name}/{backend.get_data_parallel_rank()}", dist.distributed_c10d._get_default_store())
    size = dist.get_world_size() // backend.get_data_parallel_size()
    replicas_of(process).connect(store, dist.get_rank(), size)
