"""What the plugin takes from veRL's TransferQueue and puts there, through a real one on this machine."""

import functools
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict

from benchmarks.cost import batches
from benchmarks.cost.workload import WORKLOADS, Cost, Growth, Workload
from benchmarks.meters import medians, peak_resident_bytes
from tim_adapters.verl.cpu.cluster import keep_to_loopback
from tim_adapters.verl.fields import TRACE_FIELD
from tim_adapters.verl.trainer.v1 import read_batch, read_tokens, write_weights

# veRL's default number of storage units, each a process. Here there are two, as there are cores.
_UNITS, _UNITS_HERE = 8, 2
# Routes are fetched for the recompute and for the update. So many rows of them are timed.
_FETCHES, _TIMED_ROWS = 2, 64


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


def _exchange(workload: Workload) -> list[Cost]:
    rollouts = batches.rollouts(workload)
    columns = {name: getattr(rollouts, name) for name in ("rollout_log_probs", "old_log_probs")}
    columns |= {"loss_mask": rollouts.mask, "input_ids": rollouts.token_ids}
    fields = {name: torch.nested.as_nested_tensor(list(rows), layout=torch.jagged) for name, rows in columns.items()}
    # No checksum matches, which costs the same to find out.
    traces = [{TRACE_FIELD: json.dumps([None, [[0, length, 0]], None, 0, False])} for length in rollouts.lengths]
    sizes = {name: values.values().nbytes for name, values in fields.items()}
    ids, weights, basis = sizes.pop("input_ids"), sizes["old_log_probs"], "measured at full size, on loopback"
    with _queued(list(rollouts.ids), **fields, extra_fields=NonTensorStack(*traces)) as batch:
        early = functools.partial(read_tokens, batch.keys, batch.partition_id)
        tokens = early()

        def late() -> None:
            write_weights(batch, list(read_batch(batch, tokens, 0, False, None).rollout_log_probs), False)

        first, second = medians({"early": early, "late": late}, 3).values()
        return [
            Cost(
                "driver: log-probs from the queue, weights to it",
                second,
                peak_resident_bytes(late),
                sum(sizes.values()) + weights,
                basis,
            ),
            Cost(
                "driver: ids from the queue, and their checksums",
                first,
                peak_resident_bytes(early),
                ids,
                basis,
                beside=True,
            ),
        ]


def _fetch_routes(workload: Workload, rows: int) -> tuple[float, int]:
    """The seconds and bytes of so many rows."""
    routes = batches.routes(workload.layout, workload.tokens // workload.rows)
    nested, keys = torch.nested.as_nested_tensor([routes] * rows, layout=torch.jagged), list(map(str, range(rows)))
    with _queued(keys, routed_experts=nested):
        call = functools.partial(tq.kv_batch_get, keys=keys, partition_id="train", select_fields=["routed_experts"])
        return medians({"": call}, 3)[""], routes.nbytes * rows


def costs(workload: Workload) -> list[Cost]:
    took, size = _fetch_routes(workload, _TIMED_ROWS)
    held = workload.tokens * workload.layout.token_bytes
    basis = f"scaled from {size / took / 1e9:.2f} GB/s for one reader here, to {_UNITS} storage units at that rate"
    scaled = _FETCHES * held / _UNITS * took / size
    return [
        *_exchange(workload),
        Cost("routes: from the queue", scaled, held / _UNITS, _FETCHES * held, basis),
    ]


def growth() -> list[Growth]:
    whole = WORKLOADS[0]
    tenth = replace(whole, rows=410, sampled=whole.sampled // 10)
    return [
        Growth("driver: the queue", "rows", "s", *(_exchange(each)[0].seconds for each in (tenth, whole))),
        Growth("routes: from the queue", "rows", "s", *(_fetch_routes(whole, rows)[0] for rows in (32, 320))),
    ]
