"""vLLM under veRL. What runs in vLLM's own processes is in `vllm_worker` and `tim_adapters.vllm`."""

import os
from typing import Any

from tim_adapters.verl import workers
from tim_adapters.verl.engines.protocol import Engine, Servers, read_ranks, refuse_extras
from tim_adapters.verl.settings import Launch
from tim_adapters.vllm import CONFIG_KEY, ENABLE
from tim_plugin import TimError
from tim_plugin.guard.checksums import Checksums
from tim_plugin.remote.protocol import Query

_OPTIONS = "rollout.engine_kwargs.vllm"
_EXTENSION = "tim_adapters.verl.engines.vllm_worker.WorkerExtension"


class Vllm(Engine):
    def configure(self, launch: Launch) -> None:
        refuse_extras(launch, "speculative_config")
        if isinstance(launch.get(f"{_OPTIONS}.additional_config"), str):
            switches = ("fp32_lm_head", "sampling_replay")
            launch.refuse(switches, "additional_config given as text", "Give its keys as overrides")
        if launch.get(f"{_OPTIONS}.logprobs_mode"):
            launch.refuse(("sampling_replay",), "engine_kwargs.vllm.logprobs_mode", "Remove that override")
        if launch.tim.sampling_replay:
            launch.set("rollout.logprobs_mode", "raw_logprobs")
        if self._needs_plugin(launch):
            ours = {"fp32_lm_head": launch.tim.fp32_lm_head, "temperature": self.folded_temperature(launch)}
            launch.set(f"{_OPTIONS}.additional_config.{CONFIG_KEY}", ours)
            launch.enable_in_workers(ENABLE)

    def folded_temperature(self, launch: Launch) -> float:
        return float(launch.get("rollout.temperature")) if launch.tim.sampling_replay else 1.0

    def align(self, servers: Servers, launch: Launch) -> None:
        if self._needs_plugin(launch):
            workers.call_each(servers, _require_plugin)

    def stop_params(self, query: Query) -> dict[str, object]:
        params: dict[str, object] = {"stop_token_ids": sorted(query.stop_ids)}
        return params | {"stop": list(query.stop)} if query.stop else params

    def sync_obstacle(self, launch: Launch) -> str | None:
        if launch.get(f"{_OPTIONS}.worker_extension_cls") not in (None, _EXTENSION):
            return "engine_kwargs.vllm.worker_extension_cls takes the place of its own extension"
        return None

    def enable_reading(self, launch: Launch) -> None:
        launch.set(f"{_OPTIONS}.worker_extension_cls", _EXTENSION)

    def read_weights(self, servers: Servers, dtype: str) -> list[Checksums]:
        return read_ranks(servers, _ask_ranks, dtype)

    def _needs_plugin(self, launch: Launch) -> bool:
        return launch.tim.fp32_lm_head or self.folded_temperature(launch) != 1


def _require_plugin(_: object) -> None:
    if os.environ.get(ENABLE) != "1" or "tim" not in os.environ.get("VLLM_PLUGINS", "tim").split(","):
        raise TimError(
            f"vLLM did not load tim-plugin. Its server needs {ENABLE}=1 in Ray's runtime environment, "
            "and 'tim' in VLLM_PLUGINS if that is set."
        )


async def _ask_ranks(server: Any, dtype: str) -> list[str]:
    return await server.engine.collective_rpc("tim_checksums", args=(dtype,))
