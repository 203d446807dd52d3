"""SGLang under veRL. What runs in SGLang's own processes is in `tim_adapters.sglang`."""

import base64
import functools
import importlib.util
import json
import os
from collections.abc import AsyncIterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from ray.actor import ActorHandle
from torch import Tensor

from tim_adapters.installed import installed_before, require_supported
from tim_adapters.patch import Original, patch
from tim_adapters.sglang import ENABLE, EXACT_ADAPTER, FP32_ROUTER, IMAGES
from tim_adapters.sglang.weights import ACTION, LIVE, REFRESH, WITNESS, ranks_in
from tim_adapters.verl import workers
from tim_adapters.verl.engines import draws, exact, images, schemes, sglang_draws
from tim_adapters.verl.engines.disaggregation import join_legs, note_prefill, with_decoders
from tim_adapters.verl.engines.live import Access, ServerSide
from tim_adapters.verl.engines.protocol import Engine, Held, NamedServers, Servers, is_readable, read_ranks
from tim_adapters.verl.fields import BUILT_IN
from tim_adapters.verl.settings import ROOT, Launch
from tim_plugin import TimError
from tim_plugin.engine.selftest import TracedRollout
from tim_plugin.guard.weights.refresh import Joins
from tim_plugin.hf.quantization import Scheme
from tim_plugin.hf.types import ModelConfig
from tim_plugin.remote.protocol import Query
from tim_plugin.serve.recurrent import SGLANG_SETTINGS

_OPTIONS = "rollout.engine_kwargs.sglang"
_HEAD = "engine_kwargs.sglang.enable_fp32_lm_head"
_OLD_MODULE = "sglang.srt.layers.moe.routed_experts_capturer"
_NEW_MODULE = "sglang.srt.state_capturer.routed_experts"
_ROUTES = ("routing_replay",)
# These MoE kernels route by themselves. SGLang picks them on Blackwell cards, and for gpt-oss.
_UNRECORDED_KERNELS = ("flashinfer_trtllm", "experimental_sgl_trtllm", "flashinfer_mxfp4", "triton_kernel")
# The ways to speculate that keep the routes of the tokens they verify, each with the first release that does.
_RECORDED_DRAFTS = {"EAGLE": "0.5.15", "EAGLE3": "0.5.15", "NEXTN": "0.5.15", "STANDALONE": "0.5.15"}
_HARMLESS_TO_EXACT: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("speculative_algorithm", "quantization", "dtype"), ()),
    **dict.fromkeys(("enable_torch_compile", "enable_dp_attention", "enable_two_batch_overlap"), (False,)),
    **dict.fromkeys(("pp_size", "attn_cp_size"), (1,)),
    "kv_cache_dtype": ("auto",),
    "model_impl": ("auto", "sglang"),
    "moe_a2a_backend": ("none",),
}
_on_generate = patch(
    "verl.workers.rollout.sglang_rollout.async_sglang_server:SGLangHttpServer.generate",
    expects=("prompt_ids", "sampling_params", "request_id"),
)(note_prefill)


class Sglang(Engine):
    def configure(self, launch: Launch) -> None:
        require_supported("sglang")
        if launch.tim.exact:
            _configure_exact(launch)
        if launch.tim.routing_replay:
            _refuse_unrecorded_drafts(launch)
            _choose_moe_kernel(launch)
        if launch.get(f"rollout.{_HEAD}") is False:
            launch.refuse(("fp32_lm_head",), f"{_HEAD}=false", "Remove that override")
        if launch.tim.fp32_lm_head:
            launch.set(f"rollout.{_HEAD}", True)
        if launch.tim.fp32_router:
            if installed_before("sglang", "0.5.11"):
                launch.refuse(("fp32_router",), "SGLang before 0.5.11, which loads no plugins", "Upgrade SGLang")
            launch.enable_in_workers(FP32_ROUTER)
        if launch.tim.fp32_lm_head or launch.tim.routing_replay or launch.tim.fp32_router:
            launch.enable_in_workers(ENABLE)
        if launch.tim.repair:
            launch.enable_in_workers(IMAGES)
        draws.derive(launch, launch.drafts_with_mtp or bool(launch.get(f"{_OPTIONS}.speculative_algorithm")))

    def scheme(self, launch: Launch) -> Scheme | None:
        return schemes.of_sglang(launch)

    def align(self, servers: Servers, launch: Launch) -> None:
        every = [server for group in with_decoders(servers) for server in group]
        if launch.get("rollout.enable_rollout_routing_replay"):
            workers.call_each(every, install)
        if launch.tim.sampling_replay or launch.tim.score_centering:
            workers.call_each(every, _require_tempered_log_probs)
        if launch.tim.fp32_router:
            workers.call_each(every, _require_router_plugin)
        has_own_sets = not installed_before("sglang", "0.5.16") and launch.config.trainer.device != "npu"
        if (recording := draws.recording(launch, has_own_sets)).is_on:
            workers.call_each(servers, sglang_draws.install, recording)
        if launch.tim.fp32_lm_head or launch.tim.routing_replay:
            workers.call_each(servers, _join_legs)

    def self_test(
        self, server: ActorHandle, launch: Launch, prompts: list[list[int]], buffers: dict[str, Tensor]
    ) -> tuple[TracedRollout, str]:
        temperature = launch.get("rollout.temperature")
        return exact.sample_evidence(server, _ask_witness, self.abort, prompts, temperature, buffers), "SGLang"

    def follow_images(self, servers: Servers) -> None:
        images.install(servers, images.in_sglang)

    def stop_params(self, query: Query) -> dict[str, object]:
        return {"stop_token_ids": sorted(query.stop_ids)}

    def sync_unsupported_reason(self, launch: Launch) -> str | None:
        if installed_before("sglang", "0.5.11"):
            return "SGLang before 0.5.11 loads no plugins, so its weights cannot be read"
        return None

    def enable_reading(self, launch: Launch) -> None:
        launch.enable_in_workers(ENABLE)

    def read_weights(self, servers: NamedServers, refreshed: Joins | None = None) -> Held:
        action = ACTION if refreshed is None else REFRESH + json.dumps(refreshed)
        return read_ranks(servers, functools.partial(_ask_ranks, action=action))

    @staticmethod
    async def abort(server: Any, request_id: str) -> None:
        server.tokenizer_manager.abort_request(request_id)

    def live_side(self, access: Access, launch: Launch) -> ServerSide:
        ask = _ask_live if is_readable(self, launch) else None
        return ServerSide(access, self.folded_temperature(launch), self.abort, ask)


def _configure_exact(launch: Launch) -> None:
    if installed_before("sglang", "0.5.12"):
        launch.refuse(("exact",), "SGLang before 0.5.12", f"Upgrade SGLang, set {ROOT}.rollout.name={BUILT_IN}")
    exact.refuse_conflicts(launch, _OPTIONS, _HARMLESS_TO_EXACT)
    given = json.loads(launch.get(f"{_OPTIONS}.json_model_override_args") or "{}")
    overrides = given | exact.serve_options(launch, folded_temperature=1.0).as_overrides()
    launch.set(f"{_OPTIONS}.json_model_override_args", json.dumps(overrides))
    # The first compiles the model. The second gives windowed layers a cache that only SGLang's attention can address.
    prefill = "piecewise" if installed_before("sglang", "0.5.14") else "prefill"
    launch.set(f"{_OPTIONS}.disable_{prefill}_cuda_graph", True)
    launch.set(f"{_OPTIONS}.disable_hybrid_swa_memory", True)
    launch.set(f"{_OPTIONS}.enable_multimodal", False)  # it would look for a processor of exact mode's model
    if exact.serves_hybrid(launch) and not launch.get(f"{_OPTIONS}.disable_radix_cache"):
        exact.refuse_options(launch, _OPTIONS, SGLANG_SETTINGS)
        launch.set(f"{_OPTIONS}.disable_overlap_schedule", True)
        launch.set(f"{_OPTIONS}.page_size", 1)
    launch.enable_in_workers(ENABLE)
    if launch.has_adapter:
        launch.enable_in_workers(EXACT_ADAPTER)


def _refuse_unrecorded_drafts(launch: Launch) -> None:
    algorithm, branches = (launch.get(f"{_OPTIONS}.speculative_{name}") for name in ("algorithm", "eagle_topk"))
    if launch.drafts_with_mtp:
        algorithm, branches = (launch.get(f"model.mtp.speculative_{name}") for name in ("algorithm", "eagle_topk"))
    if not algorithm:
        return
    what = f"speculative decoding by {algorithm}"
    release = _RECORDED_DRAFTS.get(algorithm.upper())
    if release is None:
        reason = "under which SGLang does not keep the routes of the tokens that it verifies"
        launch.refuse(_ROUTES, f"{what}, {reason}", "Use EAGLE or MTP")
    elif installed_before("sglang", release):
        reason = "where the draft model's routes take the place of the policy's"
        launch.refuse(_ROUTES, f"{what} on SGLang before {release}, {reason}", "Upgrade SGLang")
    elif branches != 1:
        reason = "whose accepted tokens SGLang moves in its cache without their routes"
        launch.refuse(_ROUTES, f"{what} with a tree of drafts, {reason}", "Set speculative_eagle_topk=1")


def _choose_moe_kernel(launch: Launch) -> None:
    kernel = launch.get(f"{_OPTIONS}.moe_runner_backend") or "auto"
    if kernel in _UNRECORDED_KERNELS:
        what = f"moe_runner_backend={kernel}, which routes by itself and records nothing"
        launch.refuse(_ROUTES, what, "Remove that override")
    # An all-to-all backend brings its own kernel, which is given the routes.
    dispatches = launch.get(f"{_OPTIONS}.moe_a2a_backend") not in (None, "none")
    if kernel == "auto" and not dispatches and launch.config.trainer.device != "npu":
        launch.set(f"{_OPTIONS}.moe_runner_backend", "triton")


def _join_legs(server: object) -> None:
    join_legs(server, _on_generate, None)


def install(server: Any) -> None:
    """Lets veRL's server read the routes of SGLang 0.5.14, on which it fails every request."""
    if server.config.skip_tokenizer_init:
        _decode_routes.install(server.model_config.hf_config.get_text_config(), on=server.tokenizer_manager)
    else:
        _alias_decoder.install()


@patch("sglang.srt.managers.tokenizer_manager:TokenizerManager.generate_request", expects=("obj", "request"))
async def _decode_routes(
    model: ModelConfig, original: Original, obj: object, request: object = None
) -> AsyncIterator[object]:
    """With routes and no tokenizer: decodes the routes, which veRL expects as a tensor."""
    async for output in original(obj, request):
        # veRL's own calls have no HTTP request. A client of the HTTP server still gets text.
        if request is None and isinstance(text := output["meta_info"].get("routed_experts"), str):
            routes = torch.tensor(np.frombuffer(base64.b64decode(text), dtype=np.int32))
            output["meta_info"]["routed_experts"] = routes.view(-1, model.num_hidden_layers, model.num_experts_per_tok)
        yield output


@patch("sys:modules", expects=None)
def _alias_decoder(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """With routes and a tokenizer: gives SGLang's route decoder the old name that veRL imports."""
    if _OLD_MODULE not in modules and importlib.util.find_spec(_OLD_MODULE) is None:
        modules[_OLD_MODULE] = importlib.import_module(_NEW_MODULE)
    return modules


def _require_tempered_log_probs(_: object) -> None:
    if os.environ.get("SGLANG_RETURN_ORIGINAL_LOGPROB", "").lower() in ("1", "true"):
        raise TimError(
            "tim.sampling_replay and tim.score_centering need log-probs after the temperature. "
            "Unset SGLANG_RETURN_ORIGINAL_LOGPROB"
        )


def _require_router_plugin(_: object) -> None:
    is_enabled = os.environ.get(ENABLE) == os.environ.get(FP32_ROUTER) == "1"
    if not is_enabled or "tim" not in (os.environ.get("SGLANG_PLUGINS") or "tim").split(","):
        raise TimError(
            f"SGLang did not load tim-plugin for fp32_router. Its server needs {ENABLE}=1 and {FP32_ROUTER}=1 in "
            "Ray's runtime environment, and 'tim' in SGLANG_PLUGINS if that is set."
        )


async def _ask_live(server: Any, request: str) -> list[str]:
    return await _ask_ranks(server, LIVE + request)


async def _ask_witness(server: Any, request: str) -> list[str]:
    return await _ask_ranks(server, WITNESS + request)


async def _ask_ranks(server: Any, action: str = ACTION) -> list[str]:
    from sglang.srt.managers.io_struct import CheckWeightsReqInput

    request = CheckWeightsReqInput(action=action)
    success, message, *_ = await server.tokenizer_manager.check_weights(request)
    if not success:
        raise TimError(f"SGLang answered {message}. To load tim-plugin, it needs 'tim' in any SGLANG_PLUGINS")
    return ranks_in(message)
