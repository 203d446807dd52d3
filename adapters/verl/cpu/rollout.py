"""The built-in engine as a veRL rollout backend: a replica that starts a server, and an adapter that syncs to it."""

import os
from typing import Any

import ray
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica
from verl.workers.rollout.utils import ensure_async_iterator

from tim_adapters.verl.cpu.server import Server


def _server_name(replica_rank: int) -> str:
    return f"tim_rollout_{replica_rank}"


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        if self.is_reward_model or self.is_teacher_model:
            raise NotImplementedError("the built-in engine serves the policy only, not reward or teacher models")
        name = _server_name(self.replica_rank)
        actor = ray.remote(Server).options(name=name, num_cpus=0, max_concurrency=100_000)
        server = actor.remote(self.config, self.model_config, self.replica_rank)
        self.servers, self._server_handle, self._server_address = [server], server, name


class ServerAdapter(BaseRollout):
    def __init__(self, *args: Any, replica_rank: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.replica_rank = int(os.environ["RANK"]) if replica_rank is None else replica_rank
        self.is_leader_rank = True

    async def resume(self, tags: list[str]) -> None:
        """The weights stay in memory."""

    async def release(self) -> None:
        """The weights stay in memory."""

    async def update_weights(
        self,
        weights: Any,
        global_steps: int | None = None,
        peft_config: dict[str, Any] | None = None,
        base_sync_done: bool = False,
        **_: Any,
    ) -> None:
        tensors = [(name, tensor.detach().clone()) async for name, tensor in ensure_async_iterator(weights)]
        server = ray.get_actor(_server_name(self.replica_rank))
        await server.load_weights.remote(tensors, global_steps, peft_config if base_sync_done else None)
