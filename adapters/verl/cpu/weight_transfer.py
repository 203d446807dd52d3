"""A checkpoint engine over Ray's object store, for `separate_async`, whose stock ones all need accelerators."""

from collections.abc import AsyncIterator, Iterable

from ray.util.queue import Queue
from torch import Tensor
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry


@CheckpointEngineRegistry.register("tim")
class QueueCheckpointEngine(CheckpointEngine):
    """The first training rank puts one copy of the weights on a queue for each rollout worker."""

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._is_master = is_master
        self._queue: Queue = None
        self._receivers = 0

    def prepare(self) -> dict[str, Queue]:
        if self._is_master and self._queue is None:
            self._queue = Queue(actor_options={"num_cpus": 0})
        return {"queue": self._queue}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Queue]]
    ) -> tuple[dict[str, list[object]], ...]:
        return tuple(
            {"queue": [metadata[0]["queue"]] * size, "receivers": [rollout_world_size] * size}
            for size in (actor_wg_world_size, rollout_world_size)
        )

    def init_process_group(self, queue: Queue, receivers: int) -> None:
        self._queue = queue
        self._receivers = receivers

    def finalize(self) -> None:
        """The queue is kept for the next sync."""

    async def send_weights(self, weights: Iterable[tuple[str, Tensor]], global_steps: int | None = None) -> None:
        tensors = [(name, tensor.detach().clone()) for name, tensor in weights]  # every rank takes part in gathering
        for _ in range(self._receivers if self._is_master else 0):
            await self._queue.put_async(tensors)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, Tensor]]:
        for item in await self._queue.get_async():
            yield item
