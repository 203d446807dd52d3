"""Lets veRL train SmolVLM, an Idefics3, whose processor it refuses. That cuts each image into tiles."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tim_adapters.patch import Original, patch
from tim_adapters.verl import compat
from tim_plugin.hf.loading import load_pretrained
from tim_plugin.hf.vision import process_images

_FAMILY = "idefics3"


def install_in_driver() -> None:
    _processor.install()


def install_in_agent_loops(worker: Any) -> None:
    model = worker.model_config
    if worker.processor is None and (processor := _load(model.local_tokenizer_path, model.hf_config)):
        processor.chat_template = model.custom_chat_template or processor.chat_template
        worker.processor = processor
        _pixels.install(processor, on=worker)


def install_in_vllm(server: Any) -> None:
    model = server.model_config
    if model.processor is None and (processor := _load(model.local_tokenizer_path, model.hf_config)):
        _collapse.install(processor)


def _load(path: str, config: Any) -> Any:
    if config.model_type == _FAMILY:
        return load_pretrained("AutoProcessor", path)
    return None


@patch("verl.workers.config.model:hf_processor", expects=("name_or_path",))
def _processor(original: Original, name_or_path: str, **options: Any) -> object:
    """Any recipe but `monitor`: gives the data set SmolVLM's processor."""
    if processor := original(name_or_path, **options):
        return processor
    try:
        return _load(name_or_path, load_pretrained("AutoConfig", name_or_path))
    except ValueError:  # a folder may hold a tokenizer alone
        return None


@patch(f"{compat.AGENT_WORKER}._compute_multi_modal_inputs", expects=("output", "input_ids"))
def _pixels(processor: Any, original: Original, output: Any, input_ids: Tensor) -> dict[str, Tensor]:
    """SmolVLM: processes the images without the text, and lays their tiles out so that veRL can join any rows."""
    images = (output.multi_modal_data or {}).get("images")
    if not images:
        return {}
    pixels = process_images(processor.image_processor, [images], output.mm_processor_kwargs or {})
    return {name: pixels[name].transpose(0, 1) for name in ("pixel_values", "pixel_attention_mask")}


@patch("verl.workers.rollout.vllm_rollout.vllm_async_server:qwen2_5_vl_dedup_image_tokens", expects=("prompt_ids",))
def _collapse(processor: Any, original: Original, prompt_ids: Sequence[int], _: object) -> list[int]:
    """SmolVLM: leaves one token for each image, since vLLM writes its tiles out again."""
    edge = processor.fake_image_token_id
    collapsed: list[int] = []
    is_inside = is_last_tile = False
    for token in prompt_ids:
        # Each tile starts with an edge. The last shows the whole image, and ends with one too.
        if token == edge and is_last_tile:
            collapsed.append(processor.image_token_id)
            is_inside = is_last_tile = False
        elif token == edge or is_inside:
            is_inside = True
            is_last_tile |= token == processor.global_image_token_id
        else:
            collapsed.append(token)
    return collapsed
