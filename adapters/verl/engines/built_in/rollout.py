"""The built-in engine as a veRL rollout backend: a replica that starts a server, and an adapter that syncs to it."""

import asyncio
import os

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.utils.device import get_device_name, get_resource_name, get_visible_devices_keyword
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica
from verl.workers.rollout.utils import ensure_async_iterator

from tim_adapters.verl import compat
from tim_adapters.verl.engines.built_in.server import RolloutServer


def _server_name(replica_rank: int) -> str:
    return f"tim_rollout_{replica_rank}"


def _place(_: object) -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids()[get_resource_name()][0]


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        if self.is_reward_model or self.is_teacher_model:
            raise NotImplementedError("the built-in engine serves the policy only, not reward or teacher models")
        name = _server_name(self.replica_rank)
        # The server shares its workers' devices, which Ray has already given out. It has one stage on each.
        places = await asyncio.gather(*(worker.__ray_call__.remote(_place) for worker in self.workers))
        variables = dict.fromkeys(compat.keep_devices_variables(), "1")
        variables[get_visible_devices_keyword()] = ",".join(device for _, device in places)
        actor = ray.remote(RolloutServer).options(
            name=name,
            num_cpus=0,
            max_concurrency=100_000,
            scheduling_strategy=NodeAffinitySchedulingStrategy(places[0][0], soft=False),
            runtime_env={"env_vars": variables} if get_device_name() != "cpu" else None,
        )
        server = actor.remote(self.config, self.model_config, self.replica_rank, get_device_name())
        self.servers = [server]
        self._server_handle = server
        self._server_address = name


class ServerAdapter(BaseRollout):
    def __init__(self, *args: object, replica_rank: int | None = None, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        replica, stage = divmod(int(os.environ["RANK"]), self.config.pipeline_model_parallel_size)
        self.replica_rank = replica if replica_rank is None else replica_rank
        self.is_leader_rank = stage == 0

    async def resume(self, tags: list[str]) -> None:
        """The weights stay in memory."""

    async def release(self) -> None:
        """The weights stay in memory."""

    async def update_weights(
        self,
        weights: object,
        global_steps: int | None = None,
        peft_config: dict[str, object] | None = None,
        base_sync_done: bool = False,
        **_: object,
    ) -> None:
        # Every rank takes part in gathering each tensor.
        tensors = [
            (name, tensor.detach().to("cpu", copy=True))
            async for name, tensor in ensure_async_iterator(weights)
            if self.is_leader_rank
        ]
        if self.is_leader_rank:
            server = ray.get_actor(_server_name(self.replica_rank))
            await server.load_weights.remote(tensors, global_steps, peft_config if base_sync_done else None)
