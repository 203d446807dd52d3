"""Stands in for the allocators with which an engine gives its GPU memory back while the trainer runs."""

from dataclasses import dataclass

import engine_events
import torch

_NAN_BYTE = 0xFF  # in every floating-point type that an engine keeps weights in


@dataclass
class _Block:
    storage: torch.UntypedStorage
    size: int
    saved: torch.UntypedStorage | None


class SleepingMemory:
    """While its tag sleeps a storage has no bytes. It wakes full of NaNs, unless it was offloaded."""

    def __init__(self):
        self._asleep = {}

    def release(self, tag, storages, offload):
        if tag in self._asleep:
            return
        blocks = [_Block(storage, storage.nbytes(), storage.clone() if offload else None) for storage in storages]
        for storage in storages:
            if storage.resizable():
                storage.resize_(0)
            else:  # NumPy shares it, or a file backs it
                storage.fill_(_NAN_BYTE)
        self._asleep[tag] = blocks
        held = sum(block.size for block in blocks)
        left = sum(storage.nbytes() for storage in storages)
        engine_events.record("sleep", tag=tag, held=held, freed=held - left, offloaded=offload)

    def restore(self, tags=None):
        for tag in tags or list(self._asleep):
            for block in self._asleep.pop(tag, ()):
                if block.storage.nbytes() != block.size:
                    block.storage.resize_(block.size)
                if block.saved is None:
                    block.storage.fill_(_NAN_BYTE)
                else:
                    block.storage.copy_(block.saved)
            engine_events.record("wake", tag=tag)
