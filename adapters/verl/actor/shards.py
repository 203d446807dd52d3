"""Measures and weighs a rank's shard of the batch at the end of the recompute, where both sides' log-probs lie."""

import copy
import time
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.workers.utils.padding import response_from_nested

from tim_adapters.patch import Original, patch
from tim_adapters.verl.compat import QUEUE_BRIDGE
from tim_adapters.verl.fields import SHARD_REQUEST_FIELD, WEIGHTS_FIELD
from tim_adapters.verl.sampled import SAMPLED_FIELDS, Sampled, column_checksums
from tim_plugin import TimConfig, TimError
from tim_plugin.data.rollouts import Measured
from tim_plugin.errors import describe
from tim_plugin.step.packed import correct_shard


class Shard(NamedTuple):
    """What a rank tells the driver: its rows' indexes in the queue, the checksums of what it read, and its result."""

    indexes: list[int]
    checksums: Tensor
    measured: Measured
    seconds: float


def weigh_shard(tim: TimConfig, sampled: Sampled, log_probs: Tensor, version: int) -> tuple[Tensor, Shard]:
    """`log_probs` is the recompute's output, with the prompts' positions. Returns the nested weights too."""
    started = time.perf_counter()
    old = response_from_nested(log_probs, sampled.columns["loss_mask"])
    columns = sampled.columns | {"old_log_probs": old}
    rollouts = sampled._replace(columns=columns).rollouts(list(map(str, sampled.indexes)), version)
    rows, measured = correct_shard(tim, rollouts)
    weights = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    return weights, Shard(sampled.indexes, column_checksums(columns), measured, time.perf_counter() - started)


class ShardWeigher:
    """Of the ranks that hold the same rows, only the one that writes the recompute's output weighs them."""

    def __init__(self, tim: TimConfig) -> None:
        self._tim = tim
        self._data: TensorDict | None = None
        self._shard: Shard | None = None
        self._problem: str | None = None

    @patch(f"{QUEUE_BRIDGE}:_meta_to_realdata", expects=("meta",))
    def _note_rows(self, original: Original, meta: Any) -> TensorDict:
        """Every recipe, V1: holds on to the rows of a recompute."""
        data = original(meta)
        if SHARD_REQUEST_FIELD in (meta.extra_info or ()) and "input_ids" in data:
            self._data = data.select(*SAMPLED_FIELDS, strict=False)
        return data

    @patch(f"{QUEUE_BRIDGE}:_update_meta_with_output", expects=("output", "meta"))
    def _weigh(self, original: Original, output: TensorDict, meta: Any, *args: object, **kwargs: object) -> object:
        """Every recipe, V1: measures and weighs those rows, and puts the weights in the queue."""
        version = (meta.extra_info or {}).get(SHARD_REQUEST_FIELD)
        if version is not None and self._data is not None:
            self._shard = None
            try:
                sampled = Sampled.of(meta.global_indexes, self._data)
                weights, shard = weigh_shard(self._tim, sampled, output["log_probs"], version)
                if self._tim.weighs_loss:
                    # Apart from veRL's output, whose fields have to be the same on all ranks, even if this fails.
                    original(TensorDict({WEIGHTS_FIELD: weights}, batch_size=meta.size), copy.deepcopy(meta))
                self._shard = shard
            except Exception as error:  # raised here, it would end the run
                self._problem = describe(error)
        return original(output, meta, *args, **kwargs)

    def take(self) -> Shard | None:
        shard = self._shard
        problem = self._problem
        self._data = None
        self._shard = None
        self._problem = None
        if problem:
            raise TimError(f"a training rank could not weigh its rows: {problem}")
        return shard


def install(process: Any, tim: TimConfig) -> None:
    weigher = process.tim_shard_weigher = ShardWeigher(tim)
    ShardWeigher._note_rows.install(weigher)
    ShardWeigher._weigh.install(weigher)


def take_shard(process: Any) -> Shard | None:
    """Returns that of the latest recompute, once."""
    return process.tim_shard_weigher.take()
