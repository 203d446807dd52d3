"""Loads the checkpoints that the doctor rescores with."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from tim_plugin.errors import TimError
from tim_plugin.hf.loading import adapter_base, load_model, load_pretrained
from tim_plugin.hf.sharded import hugging_face_folder
from tim_plugin.hf.types import Model, Tokenizer
from tim_plugin.hf.widening import compute_in_float32
from tim_plugin.log import progress


def load_models(
    name: str, earlier: Sequence[str], device: str, trust_remote_code: bool
) -> tuple[Model, dict[str, Model]]:
    """The model, and the older ones by name. An adapter's base counts as one of those.

    Each is held in its checkpoint's type, and computes in float32.
    """

    def load(source: str) -> Model:
        if adapter_base(source):  # merged into 16-bit weights, a small update would be lost
            return load_model(source, torch.float32, device, trust_remote_code)
        compute_in_float32(model := load_model(source, "auto", device, trust_remote_code))
        return model

    sources = {each: each for each in earlier}
    if base := adapter_base(name):
        sources[f"{base}, the base model without its adapter"] = base
    model, *others = map(load, progress([name, *sources.values()], "Loading", "model"))
    older = dict(zip(sources, others, strict=True))
    for each, other in older.items():
        if [weight.shape for weight in other.parameters()] != [weight.shape for weight in model.parameters()]:
            raise TimError(f"--earlier {each} has another architecture than --model {name}")
    return model, older


def load_tokenizer(name: str, trust_remote_code: bool) -> Tokenizer | None:
    """None if the checkpoint has none. The report then shows ids."""
    for source in filter(None, (hugging_face_folder(name), adapter_base(name))):
        with suppress(TimError):
            tokenizer = load_pretrained("AutoTokenizer", source, trust_remote_code)
            if len(tokenizer) > len(tokenizer.all_special_ids) + 1:  # an empty one is made up from a bare config
                return tokenizer
    return None
