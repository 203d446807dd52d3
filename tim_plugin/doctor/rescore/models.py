"""Loads the checkpoints that the doctor rescores with."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tim_plugin.errors import TimError
from tim_plugin.hf.devices import require_device


def load_models(name: str, earlier: Sequence[str], device: str, trust_remote_code: bool) -> tuple[Any, dict[str, Any]]:
    """The model, and the older ones by name. An adapter's base counts as one of those."""
    require_device(device)
    model = _load(name, trust_remote_code).to(device)
    older = {each: _load(each, trust_remote_code).to(device) for each in earlier}
    if base := _base_of(name):
        older[f"{base}, the base model without its adapter"] = _load(base, trust_remote_code).to(device)
    for each, other in older.items():
        if [weight.shape for weight in other.parameters()] != [weight.shape for weight in model.parameters()]:
            raise TimError(f"--earlier {each} has another architecture than --model {name}")
    return model, older


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """None if the checkpoint has none."""
    from transformers import AutoTokenizer

    for source in filter(None, (name, _base_of(name))):
        try:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
        except Exception:  # the report then shows ids
            continue
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:  # an empty one is made up from a bare config
            return tokenizer
    return None


def _base_of(name: str) -> str | None:
    path = Path(name, "adapter_config.json")
    if not path.is_file():
        return None
    try:
        base = json.loads(path.read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, LookupError, TypeError):
        base = None
    if not base:
        raise TimError(f"{path} does not give base_model_name_or_path, the model that the adapter goes on")
    return base


def _load(name: str, trust_remote_code: bool) -> Any:
    base = _base_of(name)
    try:
        from transformers import AutoModelForCausalLM
        from transformers.utils import logging

        logging.disable_progress_bar()
        model = AutoModelForCausalLM.from_pretrained(
            base or name, dtype=torch.float32, trust_remote_code=trust_remote_code
        )
        if base:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, name).merge_and_unload()
    except ImportError as error:
        raise TimError(f"loading {name} needs a package that is not installed: {error}") from None
    except Exception as error:  # transformers, safetensors and the hub each have their own
        raise TimError(f"cannot load {name} as a Hugging Face model: {error}") from None
    return model.eval()
