"""Checksums of weights that add up, so that they survive an engine's fusing, sharding, padding and repacking."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# For each tensor: its checksum, its number of elements, and whether it is a buffer.
Checksums = dict[str, tuple[int, int, bool]]
ADAPTER = "adapter."
MODULUS = 1 << 32
_CPU_CHUNK, _GPU_CHUNK = 1 << 17, 1 << 25
_WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer|\.default(?=\.|$)|\.routed_experts")
_LORA = re.compile(r"(.*)\.lora_([AB])\b(.*)")
_PACKED = re.compile(r"(.*\.experts)\.(\D.*)")
# Buffers that an engine writes as it runs.
_SCRATCH = re.compile(r"kv_cache|[kv]_cache|workspace|scratch|_buf|expert_load|_state")


@torch.no_grad()
def checksum(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of the squared bit patterns of `values` in `dtype`, modulo 2³². It stays on the device."""
    total = torch.zeros((), dtype=torch.int32, device=values.device)
    for part in values.reshape(-1).split(_CPU_CHUNK if values.is_cpu else _GPU_CHUNK):
        bits = part.to(dtype).contiguous().view(torch.int16).int()
        total += bits.mul_(bits).sum(dtype=torch.int32)
    return total


class Collector:
    """Takes tensors one at a time, under names that the trainer and the engines have in common."""

    def __init__(self, dtype: str) -> None:
        self._dtype = getattr(torch, dtype, torch.bfloat16)
        self._sums: dict[str, tuple[Tensor, int, bool]] = {}

    def add(self, name: str, values: Tensor, is_buffer: bool = False, experts: Sequence[int] | None = None) -> None:
        """Packed experts are taken apart, so that two which trade places are seen. `experts` gives their ids."""
        name = _WRAPPERS.sub("", name)
        if lora := _LORA.fullmatch(name):
            name = f"{ADAPTER}{lora[2]}.{lora[1]}{lora[3]}"
        elif not is_buffer and values.dim() > 1 and (packed := _PACKED.fullmatch(name)):
            for index, part in zip(experts or range(len(values)), values, strict=False):
                self.add(f"{packed[1]}.{index}.{packed[2]}", part)
            return
        self._sums[name] = checksum(values, self._dtype), values.numel(), is_buffer

    def add_model(self, model: nn.Module) -> None:
        for name, weight in model.named_parameters():
            if not weight.is_meta:
                self.add(name, weight.data, experts=_local_experts(model.get_submodule(name.rpartition(".")[0])))
        for name, values in model.named_buffers():
            if not values.is_meta and not values.is_complex() and not _SCRATCH.search(name):
                self.add(name, values, is_buffer=True)

    def read(self) -> Checksums:
        totals: dict[str, int] = {}
        for device in {total.device for total, _, _ in self._sums.values()}:
            names = [name for name, (total, _, _) in self._sums.items() if total.device == device]
            totals |= zip(names, torch.stack([self._sums[name][0] for name in names]).tolist(), strict=True)
        return {name: (totals[name] % MODULUS, size, is_buffer) for name, (_, size, is_buffer) in self._sums.items()}


def of_model(model: nn.Module, dtype: str, adapter: Iterable[tuple[str, Tensor]] = ()) -> Checksums:
    collector = Collector(dtype)
    collector.add_model(model)
    for name, values in adapter:
        collector.add(name, values)
    return collector.read()


def join_ranks(ranks: Sequence[Checksums]) -> Checksums:
    """One engine's checksums from those of its ranks. Shards add up, and copies count once."""
    joined: Checksums = {}
    for name in dict.fromkeys(name for rank in ranks for name in rank):
        totals, sizes, buffers = zip(*{tuple(rank[name]) for rank in ranks if name in rank}, strict=True)
        joined[name] = sum(totals) % MODULUS, sum(sizes), any(buffers)
    return joined


def _local_experts(module: Any) -> Sequence[int] | None:
    """Under expert parallelism, the ids of the experts on this rank: by vLLM's map, or SGLang's even split."""
    if isinstance(places := getattr(module, "_expert_map", None), Tensor):
        return [index for _, index in sorted((place, i) for i, place in enumerate(places.tolist()) if place >= 0)]
    if rank := getattr(module, "moe_ep_rank", 0):
        count = getattr(module, "_num_local_routed", module.num_local_experts)
        return range(rank * count, (rank + 1) * count)
    return None
