"""The float32 head in TRL's trainer, and in the vLLM that it starts."""

import os
from contextlib import AbstractContextManager
from typing import Any

import torch
from trl.trainer.utils import add_fused_lm_head

from tim_adapters import vllm
from tim_adapters.patch import Original, patch
from tim_plugin import TimError
from tim_plugin.align.head import operands
from tim_plugin.hf.structure import find_head
from tim_plugin.hf.types import Model


def fp32_head_in_vllm() -> AbstractContextManager[None]:
    os.environ[vllm.ENABLE] = "1"
    vllm.register()  # vLLM loads its plugins once in a process, perhaps before this
    return _start_vllm.applied()


@patch("trl.generation.vllm_generation:LLM", expects=("model",))
def _start_vllm(original: Original, *args: object, **kwargs: object) -> object:
    """`fp32_lm_head`, while the trainer is built: passes the setting to vLLM, for which TRL has no option."""
    return original(*args, additional_config={vllm.CONFIG_KEY: {"fp32_lm_head": True}}, **kwargs)


def use_fp32_head(model: Model, temperature: float) -> None:
    """TRL's own `cast_lm_head_to_fp32` multiplies a float32 master weight, of which vLLM has only a rounded copy."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if type(find_head(model)).forward is not torch.nn.Linear.forward:
        raise TimError("fp32_lm_head needs a plain output head in TRL. Leave it unquantised and without LoRA")
    add_fused_lm_head(model, temperature=temperature, cast_lm_head_to_fp32=True, outputs=("log_probs", "entropy"))
    _round_operands.install(model, on=model)


@patch("transformers:PreTrainedModel.forward", expects=())
def _round_operands(model: Model, original: Original, *args: object, **kwargs: object) -> object:
    """`fp32_lm_head` in TRL: rounds the operands of one model's fused head."""
    if not kwargs.get("fused_lm_head"):
        return original(*args, **kwargs)
    head: Any = find_head(model)
    stand_in: Any = torch.nn.Module()

    def round_operands(_module: object, _inputs: object, output: Any) -> None:
        output.last_hidden_state, stand_in.weight, stand_in.bias = operands(
            output.last_hidden_state, head.weight, head.bias
        )

    with model.base_model.register_forward_hook(round_operands), _swap_head.applied(stand_in, on=model):
        return original(*args, **kwargs)


@patch("transformers:PreTrainedModel.get_output_embeddings", expects=())
def _swap_head(stand_in: torch.nn.Module, original: Original) -> torch.nn.Module:
    """`fp32_lm_head` in TRL, for one forward pass: gives the rounded weight."""
    return stand_in
