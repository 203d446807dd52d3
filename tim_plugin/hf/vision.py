"""What a vision-language model takes beside its tokens, and which of its modules look at images."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tim_plugin.data.images import Image
from tim_plugin.errors import TimError
from tim_plugin.hf.types import Model, ModelConfig

# Those whose positions follow `mrope_positions`.
_MROPE_FAMILIES = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    *("glm4v", "glm4v_moe"),
)
# The names under which a model is told which tokens are an image's.
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


def image_token_id(config: object) -> int | None:
    return getattr(config, "image_token_id", None) or getattr(config, "image_token_index", None)


def mrope_merge(config: ModelConfig) -> int | None:
    """Returns how many patches to a side make a token, for a model whose multimodal RoPE is known."""
    if config.model_type in _MROPE_FAMILIES:
        return config.vision_config.spatial_merge_size
    return None


def filled_placeholders(processor: Any, inputs: Mapping[str, Tensor]) -> int | None:
    """Returns how many placeholder tokens a row's processed images stand for, where their shapes tell."""
    pixels = inputs.get("pixel_values")
    merge = getattr(processor.image_processor, "merge_size", None)
    if pixels is None:
        if any("image" in name or "pixel" in name for name in inputs):
            return None
        return 0
    if merge and "image_grid_thw" in inputs:
        return int(inputs["image_grid_thw"].prod(-1).sum()) // merge**2
    if _has_tiles(processor):
        return pixels.shape[:2].numel() * processor.image_seq_len
    return None


def _has_tiles(processor: object) -> bool:
    """Returns whether it is Idefics3's or SmolVLM's, which cut an image into tiles with tokens between them."""
    return hasattr(processor, "fake_image_token") and hasattr(processor, "image_seq_len")


def process_images(
    image_processor: Any, rows: Sequence[Sequence[Image]], options: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Returns the pixels and grids of some rows' images. `options` may be those of a whole processor."""
    known = getattr(getattr(image_processor, "valid_kwargs", None), "__annotations__", options)
    given = {**options, **options.get("images_kwargs", {})}
    own = {name: value for name, value in given.items() if name in known}
    try:
        return dict(image_processor(images=[list(row) for row in rows], return_tensors="pt", **own))
    except Exception as error:  # each processor has its own
        raise TimError(f"the model's image processor refuses the images: {error}") from error


def image_inputs(model: Model, pixels: Mapping[str, Tensor], input_ids: Tensor) -> dict[str, Tensor]:
    """Returns the further arguments of a forward pass over [rows, tokens] that hold these images."""
    parameters = inspect.signature(model.forward).parameters
    inputs = {name: values.to(model.device) for name, values in pixels.items() if name in parameters}
    is_image = input_ids.to(model.device) == (image_token_id(model.config) or -1)
    return inputs | {name: is_image.long() for name in _TOKEN_TYPES if name in parameters}


@torch.no_grad()
def count_placeholders(model: Model, pixels: Mapping[str, Tensor]) -> int:
    """Returns how many tokens the vision tower makes of these images."""
    parameters = inspect.signature(model.base_model.get_image_features).parameters
    inputs = {name: values.to(model.device) for name, values in pixels.items() if name in parameters}
    inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    features = model.base_model.get_image_features(**inputs, return_dict=True).pooler_output
    return sum(part.numel() for part in features) // model.get_input_embeddings().embedding_dim


def tower_modules(model: Model) -> set[str]:
    """Returns the names of the vision tower's modules and the projector's: all that is beside the language model."""
    if image_token_id(model.config) is None or model.base_model is model:
        return set()
    embeddings = model.get_input_embeddings()
    parts = [part for part in model.base_model.children() if embeddings not in part.modules()]
    modules = {module for part in parts for module in part.modules()}
    return {name for name, module in model.named_modules() if module in modules}
