"""Loads the checkpoints that the doctor rescores with."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from tim_plugin.doctor.rescore.images import Pixels
from tim_plugin.doctor.rescore.scorer import Adapter, Reference
from tim_plugin.errors import TimError
from tim_plugin.hf.loading import adapter_base, load_image_processor, load_model, load_pretrained
from tim_plugin.hf.sharded import hugging_face_folder
from tim_plugin.hf.structure import media_ids
from tim_plugin.hf.types import Model, Tokenizer
from tim_plugin.hf.vision import image_token_id
from tim_plugin.hf.widening import compute_in_float32
from tim_plugin.log import progress

# Parameters. A larger model is widened a layer at a time, which halves its memory and slows each pass.
_HELD_IN_FLOAT32 = 500_000_000


def load_reference(name: str, earlier: Sequence[str], device: str, trust_remote_code: bool) -> Reference:
    """An adapter's base counts as an earlier model. Each computes in float32."""
    base = adapter_base(name)
    config = load_pretrained("AutoConfig", base or hugging_face_folder(name), trust_remote_code)
    pixels = load_pixels(name, trust_remote_code) if image_token_id(config) else None

    def load(source: str) -> Model:
        if adapter_base(source):  # merged into 16-bit weights, a small update would be lost
            return load_model(source, torch.float32, device, trust_remote_code, with_tower=bool(pixels))
        model = load_model(source, "auto", device, trust_remote_code, with_tower=bool(pixels))
        if model.num_parameters() <= _HELD_IN_FLOAT32:
            return model.float()
        compute_in_float32(model)
        return model

    sources = {source: source for source in earlier}
    base_name = f"{base}, the base model without its adapter"
    if base:
        sources[base_name] = base
    model, *others = map(load, progress([name, *sources.values()], "Loading", "model"))
    older = dict(zip(sources, others, strict=True))
    for source, other in older.items():
        if [weight.shape for weight in other.parameters()] != [weight.shape for weight in model.parameters()]:
            raise TimError(f"--earlier {source} has another architecture than --model {name}")
    if base:
        adapter = Adapter(older[base_name], json.loads(Path(name, "adapter_config.json").read_bytes()))
    else:
        adapter = None
    return Reference(model, older, adapter, media_ids(config), pixels)


def load_pixels(name: str, trust_remote_code: bool) -> Pixels | None:
    """Returns None if the checkpoint has no image processor."""
    for source in filter(None, (hugging_face_folder(name), adapter_base(name))):
        with suppress(TimError):
            return Pixels(load_image_processor(source, trust_remote_code))
    return None


def load_tokenizer(name: str, trust_remote_code: bool) -> Tokenizer | None:
    """Returns None if the checkpoint has none. The report then shows ids."""
    for source in filter(None, (hugging_face_folder(name), adapter_base(name))):
        with suppress(TimError):
            tokenizer = load_pretrained("AutoTokenizer", source, trust_remote_code)
            if len(tokenizer) > len(tokenizer.all_special_ids) + 1:  # an empty one is made up from a bare config
                return tokenizer
    return None
