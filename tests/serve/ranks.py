"""Threads as the ranks of an engine, and a cache of shuffled pages."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from tim_plugin.exact.deltanet import state_shapes
from tim_plugin.exact.recurrence import Segments, States
from tim_plugin.hf.loading import load_model
from tim_plugin.serve.model import ServedModel
from tim_plugin.serve.options import ServeOptions
from tim_plugin.serve.pages import PagedRows, Pages, block_rows
from tim_plugin.serve.skeleton import build_skeleton

BLOCK, BLOCKS = 4, 64


class ThreadGroup:
    def __init__(self, rank, shared, barrier):
        self.rank_in_group = rank
        self.world_size = len(shared)
        self._shared = shared
        self._barrier = barrier

    def _exchange(self, tensor):
        self._shared[self.rank_in_group] = tensor
        self._barrier.wait()
        parts = [part.clone() for part in self._shared]
        self._barrier.wait()
        return parts

    def all_gather(self, tensor, dim):
        return torch.cat(self._exchange(tensor), dim)

    def all_reduce(self, tensor):
        parts = self._exchange(tensor)
        return sum(parts[self.rank_in_group :] + parts[: self.rank_in_group])  # each rank in another order


def groups_of(size):
    shared, barrier = [None] * size, threading.Barrier(size, timeout=60)
    return [ThreadGroup(rank, shared, barrier) for rank in range(size)]


def on_ranks(function, groups, *columns):
    """`function(group, ...)` on each rank at once."""

    def run(group, *args):
        try:
            with torch.no_grad():
                return function(group, *args)
        except Exception:
            group._barrier.abort()
            raise

    with ThreadPoolExecutor(len(groups)) as pool:
        futures = [pool.submit(run, *args) for args in zip(groups, *columns, strict=True)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise next((error for error in errors if not isinstance(error, threading.BrokenBarrierError)), errors[0])
    return [future.result() for future in futures]


def serve(folder, size, weights, reads_checkpoint=False, dtype=torch.bfloat16, **options):
    """Each rank's model with `weights` loaded, and its group."""
    groups, lock = groups_of(size), threading.Lock()

    def in_turn(*args):  # it changes torch's defaults for the whole process
        with lock:
            skeleton = build_skeleton(*args)
        groups[0]._barrier.wait()
        return skeleton

    def build(group):
        model = ServedModel(str(folder), ServeOptions(**options), dtype, torch.device("cpu"), group, reads_checkpoint)
        model.load_weights(weights.items())
        return model

    def load_in_turn(*args, **kwargs):
        with lock:
            return load_model(*args, **kwargs)

    with mock.patch.multiple("tim_plugin.serve.model", build_skeleton=in_turn, load_model=load_in_turn):
        return on_ranks(build, groups), groups


class OneSequence:
    """The steps of one sequence, on pages that have room to spare."""

    def __init__(self, model):
        self.model = model
        self.table = torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(0))
        self.caches = {}
        self.positions = None

    def attend(self, call):
        _, heads, width = call.keys.shape
        cache = self.caches.setdefault(call.layer, call.keys.new_zeros(BLOCKS, 2 * BLOCK + 1, heads, width))
        rows = PagedRows(cache, BLOCK, heads, width)
        slots = block_rows(self.table, BLOCK, rows.stride)
        pages = Pages(slots, torch.zeros_like(self.positions), self.positions + 1, slots[self.positions])
        return pages.attend(call, rows.keys, rows.values)

    def states(self, layer):
        states = self.caches.setdefault(layer, [torch.full((2, *shape), torch.nan) for shape in state_shapes(layer)])
        offsets = torch.tensor([0, len(self.positions)])
        return States(Segments.of_step(offsets, torch.tensor([1]), self.positions), *states)

    def logits(self, ids, chunks):
        parts = []
        for self.positions in torch.arange(len(ids)).split(chunks):
            parts.append(self.model.logits(self.model.hidden_states(self, ids[self.positions], self.positions)))
        return torch.cat(parts)
