"""What the plugin takes from veRL's TransferQueue and puts there, through a real one on this machine."""

import functools
import json
import logging
import math
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from statistics import median
from typing import Any

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict
from torch import Tensor
from verl.utils.transferqueue_utils import _meta_to_realdata, _update_meta_with_output, kv_batch_meta2batch_meta

from benchmarks.cost import batches
from benchmarks.cost.workload import MICRO_BATCH, WORKLOADS, Cost, Growth, Workload
from benchmarks.meters import medians, peak_resident_bytes, seconds
from tim_adapters.verl.actor.queued_routes import BatchRoutes
from tim_adapters.verl.actor.replicas import Replicas
from tim_adapters.verl.actor.shards import weigh_shard
from tim_adapters.verl.cpu.cluster import keep_to_loopback
from tim_adapters.verl.fields import TRACE_FIELD, WEIGHTS_FIELD
from tim_adapters.verl.sampled import Sampled
from tim_adapters.verl.trainer.queue import BatchReader, put
from tim_adapters.verl.trainer.v1 import read_batch
from tim_adapters.verl.workers import call_each
from tim_plugin import TimConfig

# veRL's default number of storage units, each a process. Here there are two, as there are cores.
_UNITS, _UNITS_HERE = 8, 2
# So many rows of routes are timed.
_TIMED_ROWS = 64
_REPEATS = 5
_TIS = TimConfig.model_validate({"corrections": {"tis": {}}})


@contextmanager
def queue() -> Iterator[None]:
    os.environ.setdefault("TQ_NUM_THREADS", "1")
    logging.disable(logging.WARNING)  # the queue warns of each large transfer
    keep_to_loopback()
    ray.init(
        "local", num_cpus=_UNITS_HERE + 2, include_dashboard=False, object_store_memory=1 << 28, log_to_driver=False
    )
    try:
        tq.init(OmegaConf.create({"backend": {"SimpleStorage": {"num_data_storage_units": _UNITS_HERE}}}))
        yield
    finally:
        ray.shutdown()


@contextmanager
def _queued(keys: list[str], **fields: object) -> Iterator[tq.KVBatchMeta]:
    yield tq.kv_batch_put(keys=keys, partition_id="train", fields=TensorDict(fields, batch_size=len(keys)))
    tq.kv_clear(keys=keys, partition_id="train")


def _nested(rows: Iterable[Tensor]) -> Tensor:
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def _fields(workload: Workload) -> tuple[list[str], dict[str, Any], Tensor]:
    """Returns a batch's keys, its fields as the rollout leaves them, and the old log-probs."""
    rollouts = batches.rollouts(workload)
    assert rollouts.old_log_probs is not None
    # No checksum matches, which costs the same to find out.
    traces = [{"problem": None, "versions": [[0, length, 0]], "checksum": 0} for length in rollouts.lengths]
    fields = {
        "input_ids": _nested(rollouts.token_ids),
        "loss_mask": _nested(rollouts.mask),
        "rollout_log_probs": _nested(rollouts.rollout_log_probs),
        "extra_fields": NonTensorStack(*({TRACE_FIELD: json.dumps(trace)} for trace in traces)),
    }
    return list(rollouts.ids), fields, _nested(rollouts.old_log_probs)


def _recomputed(old: Tensor, prompt: int) -> Tensor:
    """Returns the log-probs as the recompute gives them: one for each position."""
    return _nested(torch.nn.functional.pad(row, (prompt - 1, 1)) for row in old.unbind())


def _in_rank(workload: Workload) -> list[Cost]:
    """One rank's shard, where the model-parallel groups are as large as an engine."""
    shard = replace(workload, rows=workload.rows // workload.engines, sampled=workload.sampled // workload.engines)
    keys, fields, old = _fields(shard)
    log_probs = _recomputed(old, workload.prompt)
    with _queued(keys, **fields) as batch:
        meta = kv_batch_meta2batch_meta(batch)
        data = _meta_to_realdata(meta)

        def weigh() -> Tensor:
            return weigh_shard(_TIS, Sampled.of(meta.global_indexes, data), log_probs, 0)[0]

        output = TensorDict({WEIGHTS_FIELD: weigh()}, batch_size=meta.size)
        times = medians({"weigh": weigh, "write": lambda: _update_meta_with_output(output, meta)}, _REPEATS)
    turns = max(workload.engines / _UNITS, 1)
    size = old.values().nbytes
    basis = f"scaled from one rank's write, to {workload.engines} of them on {_UNITS} storage units"
    return [
        Cost("rank: TIS and all metrics", times["weigh"], peak_resident_bytes(weigh), size, "measured on one shard"),
        Cost("rank: weights to the queue", times["write"] * turns, size, size * workload.engines, basis),
    ]


def _in_driver(workload: Workload) -> list[Cost]:
    keys, fields, old = _fields(workload)
    reader = BatchReader()
    with _queued(keys, **fields) as batch:

        def early() -> None:
            reader.start(batch)
            reader.sampled()

        early()
        reports = [weigh_shard(_TIS, reader.sampled(), _recomputed(old, workload.prompt), 0)[1]]

        def late() -> None:
            assert read_batch(batch, reader, 0, False, None, pickle.loads(pickle.dumps(reports))).measured

        def step(meter: Callable[[Callable[[], object]], float]) -> tuple[float, float]:
            during_recompute = meter(early)
            put(batch, old_log_probs=old)  # veRL's own write
            return during_recompute, meter(late)

        first, second = map(median, zip(*(step(seconds) for _ in range(_REPEATS)), strict=True))
        first_peak, second_peak = step(peak_resident_bytes)
    basis = "measured at full size, on loopback"
    overrun = max(first - workload.recompute_seconds, 0)
    read = sum(fields[name].values().nbytes for name in ("input_ids", "loss_mask", "rollout_log_probs"))
    return [
        Cost("driver: adding up the ranks' reports", second + overrun, second_peak, 0, basis),
        Cost("driver: the batch from the queue, and its checksums", first, first_peak, read, basis, beside=True),
    ]


def _asking_ranks(workload: Workload) -> Cost:
    """One actor answers for all of them."""
    actor = ray.remote(type("Rank", (), {})).remote()
    ask = functools.partial(call_each, [actor] * workload.gpus, id)
    return Cost("driver: asking each rank", medians({"": ask}, _REPEATS)[""], 0, 0, "measured, with one actor for all")


def _pass_on(workload: Workload) -> float:
    """Returns the seconds that a micro-batch's routes take from one rank to another, on loopback."""
    routes = batches.routes(workload.layout, MICRO_BATCH)
    store = torch.distributed.HashStore()
    first = Replicas()
    second = Replicas()
    with ThreadPoolExecutor(1) as other:

        def exchange() -> None:
            received = other.submit(second.receive, 0)
            first.send(0, routes)
            assert received.result() is not None

        connecting = other.submit(second.connect, store, 1, 2)
        first.connect(store, 0, 2)
        connecting.result()
        return medians({"": exchange}, _REPEATS)[""]


def _fetch_routes(workload: Workload, rows: int) -> tuple[float, float, int]:
    """For so many rows: the seconds that a training rank takes to read them at first and again, and their bytes."""
    routes = batches.routes(workload.layout, workload.tokens // workload.rows)
    ids = _nested([torch.zeros(len(routes))] * rows)
    numbers = list(range(rows))
    with _queued(list(map(str, numbers)), routed_experts=_nested([routes] * rows)) as batch:
        meta = kv_batch_meta2batch_meta(batch)

        def unread() -> BatchRoutes:
            return BatchRoutes(meta, ids, workload.layout, _meta_to_realdata, Replicas())

        kept = unread()
        times = medians({"first": lambda: unread().read(numbers), "again": lambda: kept.read(numbers)}, _REPEATS)
    return times["first"], times["again"], routes.nbytes * rows


def costs(workload: Workload) -> list[Cost]:
    """Routes come a micro-batch at a time. A pass waits for its first ones, and for any that it catches up with."""
    first, again, size = _fetch_routes(workload, _TIMED_ROWS)
    rate = _UNITS * size / first
    held = workload.tokens * workload.layout.token_bytes
    micro_batch = MICRO_BATCH * workload.layout.token_bytes
    at_first = workload.engines * micro_batch
    # In each round of a broadcast, the ranks that have the routes double.
    broadcast = _pass_on(workload) * math.log2(workload.engine_ranks)
    later = (held - at_first) * (1 / rate + broadcast / at_first)
    waiting = at_first / rate + broadcast + max(later - workload.recompute_seconds, 0) + again * micro_batch / size
    basis = (
        f"scaled from {size / first / 1e9:.2f} GB/s for one reader here, to {_UNITS} storage units at that rate, "
        f"and from two ranks to groups of {workload.engine_ranks}"
    )
    return [
        *_in_rank(workload),
        _asking_ranks(workload),
        *_in_driver(workload),
        Cost("routes: each pass's first micro-batch", waiting, micro_batch, at_first, basis),
        Cost("routes: the others from the queue", later, held / workload.engines, held - at_first, basis, beside=True),
    ]


def growth() -> list[Growth]:
    whole = WORKLOADS[0]
    tenth = replace(whole, rows=410, sampled=whole.sampled // 10)
    return [
        Growth("rank: weights to the queue", "rows", "s", *(_in_rank(size)[1].seconds for size in (tenth, whole))),
        Growth("driver: the reports", "rows", "s", *(_in_driver(size)[0].seconds for size in (tenth, whole))),
        Growth("routes: from the queue", "rows", "s", *(_fetch_routes(whole, rows)[0] for rows in (32, 320))),
    ]
