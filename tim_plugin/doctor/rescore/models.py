"""Loads the checkpoints that the doctor rescores with."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from tim_plugin.errors import TimError
from tim_plugin.hf.loading import adapter_base, load_model, load_pretrained
from tim_plugin.hf.types import Model, Tokenizer


def load_models(
    name: str, earlier: Sequence[str], device: str, trust_remote_code: bool
) -> tuple[Model, dict[str, Model]]:
    """The model, and the older ones by name. An adapter's base counts as one of those."""
    model, sources = load_model(name, torch.float32, device, trust_remote_code), {each: each for each in earlier}
    if base := adapter_base(name):
        sources[f"{base}, the base model without its adapter"] = base
    older = {each: load_model(source, torch.float32, device, trust_remote_code) for each, source in sources.items()}
    for each, other in older.items():
        if [weight.shape for weight in other.parameters()] != [weight.shape for weight in model.parameters()]:
            raise TimError(f"--earlier {each} has another architecture than --model {name}")
    return model, older


def load_tokenizer(name: str, trust_remote_code: bool) -> Tokenizer | None:
    """None if the checkpoint has none. The report then shows ids."""
    for source in filter(None, (name, adapter_base(name))):
        with suppress(TimError):
            tokenizer = load_pretrained("AutoTokenizer", source, trust_remote_code)
            if len(tokenizer) > len(tokenizer.all_special_ids) + 1:  # an empty one is made up from a bare config
                return tokenizer
    return None
