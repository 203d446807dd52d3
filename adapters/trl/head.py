"""The float32 head in TRL's trainer, and in the vLLM that it starts."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from trl.trainer.utils import add_fused_lm_head

from tim_adapters import vllm
from tim_plugin import TimError
from tim_plugin.align.head import operands
from tim_plugin.hf.structure import find_head


@contextmanager
def fp32_head_in_vllm() -> Iterator[None]:
    """TRL has no option that reaches vLLM's `additional_config`."""
    from trl.generation import vllm_generation

    os.environ[vllm.ENABLE] = "1"
    vllm.register()  # vLLM loads its plugins once in a process, perhaps before this
    settings = {vllm.CONFIG_KEY: {"fp32_lm_head": True}}
    with patch.object(vllm_generation, "LLM", functools.partial(vllm_generation.LLM, additional_config=settings)):
        yield


def use_fp32_head(model: Any, temperature: float) -> None:
    """TRL's own `cast_lm_head_to_fp32` multiplies a float32 master weight, of which vLLM has only a rounded copy."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if type(find_head(model)).forward is not torch.nn.Linear.forward:
        raise TimError("fp32_lm_head needs a plain output head in TRL. Leave it unquantised and without LoRA")
    add_fused_lm_head(model, temperature=temperature, cast_lm_head_to_fp32=True, outputs=("log_probs", "entropy"))
    forward = model.forward

    @functools.wraps(forward)
    def rounded_forward(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            return forward(*args, **kwargs)
        head: Any = find_head(model)
        stand_in: Any = torch.nn.Module()

        def round_operands(_module: Any, _inputs: Any, output: Any) -> None:
            output.last_hidden_state, stand_in.weight, stand_in.bias = operands(
                output.last_hidden_state, head.weight, head.bias
            )

        with (
            model.base_model.register_forward_hook(round_operands),
            patch.object(model, "get_output_embeddings", lambda: stand_in),
        ):
            return forward(*args, **kwargs)

    model.forward = rounded_forward
