"""vLLM under veRL. What runs in vLLM's own processes is in `vllm_worker` and `tim_adapters.vllm`."""

import asyncio
import functools
import json
import os
from typing import Any

from ray.actor import ActorHandle
from torch import Tensor

from tim_adapters.installed import installed_before, require_supported
from tim_adapters.patch import patch
from tim_adapters.verl import workers
from tim_adapters.verl.engines import draws, exact, images, schemes, vllm_draws
from tim_adapters.verl.engines.disaggregation import join_legs, note_prefill, with_decoders
from tim_adapters.verl.engines.live import Access, ServerSide
from tim_adapters.verl.engines.protocol import Engine, Held, NamedServers, Servers, is_readable, read_ranks
from tim_adapters.verl.fields import BUILT_IN
from tim_adapters.verl.settings import ROOT, Launch
from tim_adapters.vllm import CONFIG_KEY, ENABLE
from tim_plugin import TimError
from tim_plugin.engine.selftest import TracedRollout
from tim_plugin.guard.weights.refresh import Joins
from tim_plugin.hf.quantization import Scheme
from tim_plugin.remote.draws import Recording
from tim_plugin.remote.protocol import Query

_OPTIONS = "rollout.engine_kwargs.vllm"
_EXTENSION = "tim_adapters.verl.engines.vllm_worker.WorkerExtension"
_ROUTES = ("routing_replay",)
_HARMLESS_TO_EXACT: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("speculative_config", "quantization", "kv_transfer_config", "logprobs_mode", "dtype"), ()),
    **dict.fromkeys(("pipeline_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size"), (1,)),
    "kv_cache_dtype": ("auto",),
    "model_impl": ("auto", "vllm"),
    "worker_extension_cls": (_EXTENSION,),
}
_MAX_LOGPROBS = 20  # vLLM's default
_on_generate = patch(
    "verl.workers.rollout.vllm_rollout.vllm_async_server:vLLMHttpServer.generate",
    expects=("prompt_ids", "sampling_params", "request_id"),
)(note_prefill)


class Vllm(Engine):
    def configure(self, launch: Launch) -> None:
        require_supported("vllm")
        if launch.tim.exact:
            self._configure_exact(launch)
        _refuse_unrecorded_routes(launch)
        if isinstance(launch.get(f"{_OPTIONS}.additional_config"), str):
            switches = ("fp32_lm_head", "fp32_router", "sampling_replay")
            launch.refuse(switches, "additional_config given as text", "Give its keys as overrides")
        if launch.get(f"{_OPTIONS}.logprobs_mode"):
            launch.refuse(
                ("sampling_replay", "score_centering"), "engine_kwargs.vllm.logprobs_mode", "Remove that override"
            )
        _configure_recording(launch)
        if launch.tim.sampling_replay is True:
            launch.set("rollout.logprobs_mode", "raw_logprobs")
        if self._changes_logits(launch):
            ours = {"fp32_lm_head": launch.tim.fp32_lm_head, "temperature": self.folded_temperature(launch)}
            launch.set(f"{_OPTIONS}.additional_config.{CONFIG_KEY}", ours)
        if launch.tim.fp32_lm_head and launch.tim.falls_back("fp32_lm_head"):
            launch.set(f"{_OPTIONS}.additional_config.{CONFIG_KEY}.head_is_optional", True)
        if launch.tim.fp32_router:
            launch.set(f"{_OPTIONS}.additional_config.{CONFIG_KEY}.fp32_router", True)
        if self._needs_plugin(launch):
            launch.enable_in_workers(ENABLE)

    def folded_temperature(self, launch: Launch) -> float:
        if launch.tim.sampling_replay is True:
            return float(launch.get("rollout.temperature"))
        return 1.0

    def scheme(self, launch: Launch) -> Scheme | None:
        return schemes.of_vllm(launch)

    def align(self, servers: Servers, launch: Launch) -> None:
        if self._needs_plugin(launch):
            workers.call_each([server for group in with_decoders(servers) for server in group], _require_plugin)
            workers.call_each(servers, _join_legs)
        if (recording := _recording(launch)).is_on:
            workers.call_each(servers, vllm_draws.install, recording)

    def self_test(
        self, server: ActorHandle, launch: Launch, prompts: list[list[int]], buffers: dict[str, Tensor]
    ) -> tuple[TracedRollout, str]:
        temperature = launch.get("rollout.temperature")
        return exact.sample_evidence(server, _ask_witness, self.abort, prompts, temperature, buffers), "vLLM"

    def head_check_unsupported_reason(self, launch: Launch) -> str | None:
        adapted = launch.get(f"{_OPTIONS}.lora_target_modules")
        if adapted:
            on_head = "lm_head" in str(adapted)
        else:
            on_head = launch.get(f"{_OPTIONS}.enable_embedding_modules")
        if on_head and not installed_before("vllm", "0.25"):
            return "newer vLLM cannot score a prompt while its head has an adapter"
        return None

    def follow_images(self, servers: Servers) -> None:
        images.install(servers, images.in_vllm)

    def stop_params(self, query: Query) -> dict[str, object]:
        params: dict[str, object] = {"stop_token_ids": sorted(query.stop_ids)}
        return params | {"stop": list(query.stop)} if query.stop else params

    def sync_unsupported_reason(self, launch: Launch) -> str | None:
        if launch.get(f"{_OPTIONS}.worker_extension_cls") not in (None, _EXTENSION):
            return "engine_kwargs.vllm.worker_extension_cls replaces the plugin's own extension"
        return None

    def enable_reading(self, launch: Launch) -> None:
        launch.set(f"{_OPTIONS}.worker_extension_cls", _EXTENSION)

    def read_weights(self, servers: NamedServers, refreshed: Joins | None = None) -> Held:
        return read_ranks(servers, functools.partial(_ask_ranks, refreshed=refreshed))

    @staticmethod
    async def abort(server: Any, request_id: str) -> None:
        await server.engine.abort(request_id)

    def live_side(self, access: Access, launch: Launch) -> ServerSide:
        ask = _ask_live if is_readable(self, launch) else None
        return ServerSide(access, self.folded_temperature(launch), self.abort, ask)

    def _configure_exact(self, launch: Launch) -> None:
        if installed_before("vllm", "0.24"):
            launch.refuse(("exact",), "vLLM before 0.24", f"Upgrade vLLM, set {ROOT}.rollout.name={BUILT_IN}")
        exact.refuse_conflicts(launch, _OPTIONS, _HARMLESS_TO_EXACT)
        for key, value in exact.serve_options(launch, self.folded_temperature(launch)).as_overrides().items():
            launch.set(f"{_OPTIONS}.hf_overrides.{key}", value)
        # A compiler would fuse the model's operations, and round them otherwise than the trainer.
        given = exact.plain(launch.get(f"{_OPTIONS}.compilation_config")) or {}
        compilation = json.loads(given) if isinstance(given, str) else given
        if compilation.get("cudagraph_mode") == "NONE":
            graphs = "NONE"
        else:
            graphs = "FULL_DECODE_ONLY"
        launch.set(f"{_OPTIONS}.compilation_config", None)
        launch.set(f"{_OPTIONS}.compilation_config", compilation | {"mode": 0, "cudagraph_mode": graphs})
        if launch.tim.sampling_replay is not True:
            launch.set("rollout.logprobs_mode", "processed_logprobs")

    def _changes_logits(self, launch: Launch) -> bool:
        return launch.tim.fp32_lm_head or self.folded_temperature(launch) != 1

    def _needs_plugin(self, launch: Launch) -> bool:
        tim = launch.tim
        return tim.routing_replay or tim.fp32_router or tim.exact or self._changes_logits(launch)


def _recording(launch: Launch) -> Recording:
    """vLLM's own record covers every request, and so would hold whole vocabularies for a validation with no top-k."""
    validation = launch.get("rollout.val_kwargs")
    is_bounded = not validation.temperature or validation.top_k > 0
    return draws.recording(launch, is_bounded and not installed_before("vllm", "0.28"))


def _configure_recording(launch: Launch) -> None:
    draws.derive(launch, launch.drafts_with_mtp or bool(launch.get(f"{_OPTIONS}.speculative_config")))
    if not (recording := _recording(launch)).is_on:
        return
    launch.set("rollout.logprobs_mode", "processed_logprobs")
    if recording.native:
        launch.set(f"{_OPTIONS}.return_sampling_mask", True)
    if launch.get(f"{_OPTIONS}.max_logprobs") != -1:
        settings = (draws.sampling_of(launch.get(key)) for key in ("rollout", "rollout.val_kwargs"))
        widths = [recording.width(sampling, keeps_ties=True) for sampling in settings]
        launch.set(f"{_OPTIONS}.max_logprobs", max(launch.get(f"{_OPTIONS}.max_logprobs") or _MAX_LOGPROBS, *widths))


def _refuse_unrecorded_routes(launch: Launch) -> None:
    """Refuses a launch where vLLM would not start with routes, or would return wrong ones."""

    def option(name: str, default: object = None) -> Any:
        value = launch.get(f"{_OPTIONS}.{name}")
        return default if value is None else value

    if installed_before("vllm", "0.22"):
        launch.refuse(_ROUTES, "vLLM before 0.22, whose record of routes is missing or can overflow", "Upgrade vLLM")
    if installed_before("vllm", "0.35") and launch.get("rollout.disaggregation.enabled"):
        what = "prefill-decode disaggregation on vLLM before 0.35, which records no routes beside a KV connector"
        launch.refuse(_ROUTES, what, "Upgrade vLLM")
    if installed_before("vllm", "0.31") and option("kv_transfer_config"):
        launch.refuse(_ROUTES, "a KV connector on vLLM before 0.31, which records no routes beside one", "Upgrade vLLM")
    caches_prefixes = option("enable_prefix_caching", launch.get("rollout.enable_prefix_caching"))
    if not installed_before("vllm", "0.31") and not caches_prefixes:
        what = "prefix caching off on vLLM from 0.31, which keeps routes in that cache"
        launch.refuse(_ROUTES, what, f"Set {ROOT}.rollout.enable_prefix_caching=true")
    if option("speculative_config.enable_adaptive_verification"):
        launch.refuse(_ROUTES, "adaptive verification of drafts, under which vLLM records no routes", "Turn it off")
    unrecorded = ["pipeline_parallel_size", "prefill_context_parallel_size"]
    if installed_before("vllm", "0.36"):
        unrecorded.append("decode_context_parallel_size")
    for name in unrecorded:
        if option(name, 1) > 1:
            launch.refuse(_ROUTES, f"{name}={option(name)}, under which vLLM records no routes", "Set it to 1")


def _join_legs(server: object) -> None:
    join_legs(server, _on_generate, "routed_experts_prompt_start")


def _require_plugin(_: object) -> None:
    if os.environ.get(ENABLE) != "1" or "tim" not in os.environ.get("VLLM_PLUGINS", "tim").split(","):
        raise TimError(
            f"vLLM did not load tim-plugin. Its server needs {ENABLE}=1 in Ray's runtime environment, "
            "and 'tim' in VLLM_PLUGINS if that is set."
        )


async def _ask_ranks(server: Any, refreshed: Joins | None = None) -> list[str]:
    replies = await _call_all_ranks(server.engine, "tim_fingerprint", json.dumps(refreshed))
    for rank, (is_read, text) in enumerate(replies):
        if not is_read:
            raise RuntimeError(f"vLLM's rank {rank} answered {text}")
    return [text for _, text in replies]


async def _call_all_ranks(engine: Any, method: str, *args: object) -> list[Any]:
    """Under data parallelism vLLM's own call returns the replies of its first engine core alone."""
    client = engine.engine_core
    if len(getattr(client, "core_engines", ())) < 2 or not hasattr(client, "_call_utility_async"):
        return await engine.collective_rpc(method, args=args)
    calls = [
        client._call_utility_async("collective_rpc", method, None, args, None, engine=core)
        for core in client.core_engines
    ]
    return [reply for replies in await asyncio.gather(*calls) for reply in replies]


async def _ask_live(server: Any, request: str) -> list[str]:
    return await server.engine.collective_rpc("tim_live", args=(request,))


async def _ask_witness(server: Any, request: str) -> list[str]:
    return await server.engine.collective_rpc("tim_witness", args=(request,))
