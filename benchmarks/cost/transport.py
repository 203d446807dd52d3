"""What the plugin takes from veRL's TransferQueue and puts there, through a real one on this machine."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import median

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict
from torch import Tensor
from verl.utils.transferqueue_utils import _meta_to_realdata, kv_batch_meta2batch_meta

from benchmarks.cost import batches
from benchmarks.cost.workload import MICRO_BATCH, WORKLOADS, Cost, Growth, Workload
from benchmarks.meters import medians, peak_resident_bytes, seconds
from tim_adapters.verl.actor.queued_routes import BatchRoutes
from tim_adapters.verl.cpu.cluster import keep_to_loopback
from tim_adapters.verl.fields import TRACE_FIELD
from tim_adapters.verl.trainer.queue import BatchReader, put
from tim_adapters.verl.trainer.v1 import read_batch, write_weights

# veRL's default number of storage units, each a process. Here there are two, as there are cores.
_UNITS, _UNITS_HERE = 8, 2
# So many rows of routes are timed.
_TIMED_ROWS = 64
_REPEATS = 5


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


def _exchange(workload: Workload) -> list[Cost]:
    rollouts = batches.rollouts(workload)
    assert rollouts.old_log_probs is not None
    old = _nested(rollouts.old_log_probs)
    fields = {
        "input_ids": _nested(rollouts.token_ids),
        "loss_mask": _nested(rollouts.mask),
        "rollout_log_probs": _nested(rollouts.rollout_log_probs),
    }
    # No checksum matches, which costs the same to find out.
    traces = [{"problem": None, "versions": [[0, length, 0]], "checksum": 0} for length in rollouts.lengths]
    extra_fields = NonTensorStack(*({TRACE_FIELD: json.dumps(trace)} for trace in traces))
    reader = BatchReader()
    with _queued(list(rollouts.ids), **fields, extra_fields=extra_fields) as batch:

        def early() -> None:
            reader.start(batch)
            reader.sampled()

        def late() -> None:
            write_weights(batch, list(read_batch(batch, reader, 0, False, None).rollout_log_probs), False)

        def step(meter: Callable[[Callable[[], object]], float]) -> tuple[float, float]:
            during_recompute = meter(early)
            put(batch, old_log_probs=old)  # veRL's own write
            return during_recompute, meter(late)

        first, second = map(median, zip(*(step(seconds) for _ in range(_REPEATS)), strict=True))
        first_peak, second_peak = step(peak_resident_bytes)
    basis = "measured at full size, on loopback"
    overrun = max(first - workload.recompute_seconds, 0)
    read = sum(values.values().nbytes for values in fields.values())
    return [
        Cost("driver: weights to the queue", second + overrun, second_peak, old.values().nbytes, basis),
        Cost("driver: the batch from the queue, and its checksums", first, first_peak, read, basis, beside=True),
    ]


def _fetch_routes(workload: Workload, rows: int) -> tuple[float, float, int]:
    """For so many rows: the seconds that a training rank takes to read them at first and again, and their bytes."""
    routes = batches.routes(workload.layout, workload.tokens // workload.rows)
    ids = _nested([torch.zeros(len(routes))] * rows)
    numbers = list(range(rows))
    with _queued(list(map(str, numbers)), routed_experts=_nested([routes] * rows)) as batch:
        meta = kv_batch_meta2batch_meta(batch)

        def unread() -> BatchRoutes:
            return BatchRoutes(meta, ids, workload.layout, _meta_to_realdata)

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
    later = (held - at_first) / rate
    waiting = at_first / rate + max(later - workload.recompute_seconds, 0) + again * micro_batch / size
    basis = f"scaled from {size / first / 1e9:.2f} GB/s for one reader here, to {_UNITS} storage units at that rate"
    return [
        *_exchange(workload),
        Cost("routes: each pass's first micro-batch", waiting, micro_batch, at_first, basis),
        Cost("routes: the others from the queue", later, held / workload.engines, held - at_first, basis, beside=True),
    ]


def growth() -> list[Growth]:
    whole = WORKLOADS[0]
    tenth = replace(whole, rows=410, sampled=whole.sampled // 10)
    return [
        Growth("driver: the queue", "rows", "s", *(_exchange(each)[0].seconds for each in (tenth, whole))),
        Growth("routes: from the queue", "rows", "s", *(_fetch_routes(whole, rows)[0] for rows in (32, 320))),
    ]
