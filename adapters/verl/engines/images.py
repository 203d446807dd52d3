"""Has veRL's vLLM and SGLang servers report what they made of a prompt's images."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from ray.actor import ActorHandle

from tim_adapters.installed import installed_before
from tim_adapters.patch import Original, patch
from tim_adapters.sglang import IMAGES
from tim_adapters.verl import tiles, workers
from tim_adapters.verl.engines.disaggregation import with_decoders
from tim_adapters.verl.fields import PROMPT_FIELD
from tim_plugin.data.image_check import EnginePrompt, one_placeholder_each
from tim_plugin.hf.vision import image_token_id, mrope_merge
from tim_plugin.log import logger

_CACHE_SIZE = "SGLANG_VLM_CACHE_SIZE_MB"
# For the answer that this task is about to give.
_prompt: ContextVar[EnginePrompt | None] = ContextVar("tim_prompt", default=None)


def install(servers: Sequence[ActorHandle], in_server: Callable[[Any], None]) -> None:
    workers.call_each([server for replica in with_decoders(servers) for server in replica], in_server)


def in_vllm(server: Any) -> None:
    tiles.install_in_vllm(server)
    _report_vllm.install(image_token_id(server.model_config.hf_config))


def in_sglang(server: Any) -> None:
    config = server.model_config.hf_config
    repairs = os.environ.get(IMAGES) == "1"
    _note_sglang.install(image_token_id(config), repairs and bool(mrope_merge(config)), on=server.tokenizer_manager)
    _report_sglang.install()
    is_emptied = repairs and not installed_before("sglang", "0.5.11")
    if installed_before("sglang", "1.0") and not is_emptied and os.environ.get(_CACHE_SIZE) != "0":
        logger.warning(
            "SGLang keeps an image's embedding across weight syncs, so a repeated image is encoded by an older "
            "vision tower. Unless the tower is frozen, add +ray_kwargs.ray_init.runtime_env.env_vars.%s='\"0\"'",
            _CACHE_SIZE,
        )


@patch("verl.workers.rollout.vllm_rollout.vllm_async_server:extract_prompt_logprobs", expects=("output", "result_dict"))
def _report_vllm(
    image_id: int, original: Original, output: Any, result_dict: dict[str, object], **rest: object
) -> None:
    """With images: adds the placeholder tokens that vLLM ran on to veRL's answer."""
    original(output=output, result_dict=result_dict, **rest)
    with suppress(Exception):  # the row then counts as unchecked
        if image_id in output.prompt_token_ids:
            result_dict[PROMPT_FIELD] = tuple(EnginePrompt.of(output.prompt_token_ids, image_id, None, None))


@patch("sglang.srt.managers.tokenizer_manager:TokenizerManager._tokenize_one_request", expects=("obj",))
async def _note_sglang(image_id: int, collapses: bool, original: Original, obj: Any) -> object:
    """With images: notes SGLang's placeholders, grids and positions. `repair`: keeps it from re-encoding text."""
    has_images = isinstance(getattr(obj, "image_data", None), list) and isinstance(obj.input_ids, list)
    if collapses and has_images and not obj.video_data:
        obj.input_ids = one_placeholder_each(obj.input_ids, image_id, len(obj.image_data))
    request = await original(obj)
    _prompt.set(None)
    with suppress(Exception):  # the row then counts as unchecked
        if image_id in request.input_ids:
            _prompt.set(_read_sglang(request, image_id))
    return request


def _read_sglang(request: Any, image_id: int) -> EnginePrompt:
    inputs = request.mm_inputs or {}
    fields = inputs if isinstance(inputs, dict) else vars(inputs)
    given = [getattr(item, "image_grid_thw", None) for item in fields.get("mm_items") or ()]
    grids = [grid for tensor in given if tensor is not None for grid in tensor.reshape(-1, 3).tolist()]
    positions = fields.get("mrope_positions")
    return EnginePrompt.of(request.input_ids, image_id, grids, None if positions is None else positions.cpu())


@patch("verl.workers.rollout.sglang_rollout.async_sglang_server:TokenOutput", expects=())
def _report_sglang(original: Original, **answer: Any) -> object:
    """With images: adds them to veRL's answer."""
    if prompt := _prompt.get():
        answer["extra_fields"] = answer.get("extra_fields", {}) | {PROMPT_FIELD: tuple(prompt)}
    return original(**answer)
