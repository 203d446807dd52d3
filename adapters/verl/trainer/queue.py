"""The driver's reads from veRL's TransferQueue, and its writes. What can be read during the recompute is read then."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from torch import Tensor
from transfer_queue import KVBatchMeta

from tim_adapters.patch import Original, patch
from tim_adapters.verl.sampled import COLUMNS, SAMPLED_COLUMNS, SAMPLED_FIELDS, Sampled
from tim_adapters.verl.workers import START_SECONDS


class BatchReader:
    """veRL's driver writes the old log-probs to the queue itself, so they are taken on their way there."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "tim-reader")
        self._keys: list[str] = []
        self._reading: Future[Sampled] | None = None
        # For each column, the rows and the values of its latest write since `start`.
        self._written: dict[str, tuple[list[int], object]] = {}
        self._note_write.install(self)

    def start(self, batch: KVBatchMeta) -> None:
        """Call this before the recompute."""
        self._keys = list(batch.keys)
        self._written = {}
        self._reading = self._thread.submit(read_sampled, self._keys, batch.partition_id)

    def sampled(self) -> Sampled:
        assert self._reading
        return self._reading.result(START_SECONDS)

    def finish(self, batch: KVBatchMeta, with_old: bool) -> Sampled:
        """It uses the columns as the queue now has them. A subclass may have skipped `start`, or changed the rows."""
        if not self._reading or self._keys != list(batch.keys):
            self.start(batch)
        try:
            sampled = self.sampled()
        finally:
            self._reading = None
        written = self._written
        self._written = {}
        columns = {name: values for name, values in sampled.columns.items() if name not in written}
        for name, (indexes, values) in written.items():
            if indexes == sampled.indexes and isinstance(values, Tensor) and values.layout == torch.jagged:
                columns[name] = values.contiguous()
        if missing := [name for name in (COLUMNS if with_old else SAMPLED_COLUMNS) if name not in columns]:
            columns |= get(batch, *missing).items()
        return sampled._replace(columns=columns)

    @patch("transfer_queue.client:AsyncTransferQueueClient.async_put", expects=("data", "metadata"))
    def _note_write(
        self, original: Original, client: object, data: TensorDict, metadata: Any = None, *args: object, **kwargs: Any
    ) -> object:
        """Every recipe, V1: keeps the log-probs that the driver writes, which spares reading them back."""
        if self._reading and metadata is not None:
            self._written |= {name: (list(metadata.global_indexes), data[name]) for name in COLUMNS if name in data}
        return original(client, data, metadata, *args, **kwargs)


def read_sampled(keys: list[str], partition: str) -> Sampled:
    data = tq.kv_batch_get(keys=keys, partition_id=partition, select_fields=list(SAMPLED_FIELDS))
    meta = tq.get_client().kv_retrieve_meta(keys=keys, partition_id=partition, create=False)
    return Sampled.of(meta.global_indexes, data)


def get(batch: KVBatchMeta, *fields: str, rows: list[int] | None = None) -> TensorDict:
    """Returns those of the fields that the batch has, of all its rows by default."""
    keys = batch.keys if rows is None else [batch.keys[row] for row in rows]
    return tq.kv_batch_get(keys=keys, partition_id=batch.partition_id, select_fields=list(fields))


def put(batch: KVBatchMeta, **fields: Tensor) -> KVBatchMeta:
    return tq.kv_batch_put(
        keys=batch.keys, partition_id=batch.partition_id, fields=TensorDict(fields, batch_size=len(batch))
    )
