"""SGLang under veRL. What runs in SGLang's own processes is in `tim_adapters.sglang`."""

import base64
import importlib.util
import os
from collections.abc import AsyncIterator
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tim_adapters.patch import Original, patch
from tim_adapters.sglang import ACTION, ENABLE
from tim_adapters.verl import workers
from tim_adapters.verl.engines.protocol import Engine, Servers, read_ranks, refuse_extras
from tim_adapters.verl.settings import Launch
from tim_plugin import TimError
from tim_plugin.guard.checksums import Checksums
from tim_plugin.hf.types import ModelConfig
from tim_plugin.remote.protocol import Query

_HEAD = "engine_kwargs.sglang.enable_fp32_lm_head"
_OLD_MODULE = "sglang.srt.layers.moe.routed_experts_capturer"
_NEW_MODULE = "sglang.srt.state_capturer.routed_experts"


class Sglang(Engine):
    def configure(self, launch: Launch) -> None:
        refuse_extras(launch, "speculative_algorithm")
        if launch.get(f"rollout.{_HEAD}") is False:
            launch.refuse(("fp32_lm_head",), f"{_HEAD}=false", "Remove that override")
        if launch.tim.fp32_lm_head:
            launch.set(f"rollout.{_HEAD}", True)

    def align(self, servers: Servers, launch: Launch) -> None:
        if launch.get("rollout.enable_rollout_routing_replay"):
            workers.call_each(servers, install)
        if launch.tim.sampling_replay:
            workers.call_each(servers, _require_tempered_log_probs)

    def stop_params(self, query: Query) -> dict[str, object]:
        return {"stop_token_ids": sorted(query.stop_ids)}

    def sync_obstacle(self, launch: Launch) -> None:
        return None

    def enable_reading(self, launch: Launch) -> None:
        launch.enable_in_workers(ENABLE)

    def read_weights(self, servers: Servers, dtype: str) -> list[Checksums]:
        return read_ranks(servers, _ask_ranks, dtype)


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
            "tim.sampling_replay needs log-probs after the temperature. Unset SGLANG_RETURN_ORIGINAL_LOGPROB"
        )


async def _ask_ranks(server: Any, dtype: str) -> list[str]:
    from sglang.srt.managers.io_struct import CheckWeightsReqInput

    request = CheckWeightsReqInput(action=ACTION + dtype)
    success, message, *payload = await server.tokenizer_manager.check_weights(request)
    if not success or not payload:
        raise TimError(f"SGLang did not load tim-plugin ({message}). It needs 0.5.14, and 'tim' in any SGLANG_PLUGINS")
    return [rank["tim"] for rank in payload[0]]
