"""The float32 head in TRL's trainer, and in the vLLM that it starts."""

import inspect
import os
from contextlib import AbstractContextManager
from types import SimpleNamespace

import torch
from torch import Tensor
from trl.kernels import ChunkedLogProbFunction

from tim_adapters import vllm
from tim_adapters.patch import Original, patch
from tim_plugin import TimError
from tim_plugin.align.head_log_probs import head_log_probs
from tim_plugin.data.sampling_sets import SamplingSets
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


def use_fp32_head(model: Model) -> None:
    """This is for a model that has TRL's fused head. TRL's own `cast_lm_head_to_fp32` multiplies in float32, which
    tensor cores do not, and by a float32 master weight, of which vLLM has only a rounded copy.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if type(find_head(model)).forward is not torch.nn.Linear.forward:
        raise TimError("fp32_lm_head needs a plain output head in TRL. Leave it unquantised and without LoRA")
    _score.check()
    _forward.install(on=model)


@patch("transformers:PreTrainedModel.forward", expects=())
def _forward(original: Original, *args: object, **kwargs: object) -> object:
    """`fp32_lm_head` in TRL: has one model's fused head score in float32, and checks that it did."""
    if not kwargs.get("fused_lm_head"):
        return original(*args, **kwargs)
    scored: list[bool] = []
    with _score.applied(scored):
        output = original(*args, **kwargs)
    if not scored:
        raise TimError(
            "fp32_lm_head is on, but this model's log-probs did not come from TRL's fused head. "
            "Turn off the kernel that replaces it, or take fp32_lm_head out of the recipe"
        )
    return output


@patch("trl.kernels:ChunkedLogProbFunction.apply", expects=())
def _score(scored: list[bool], original: Original, *args: object) -> tuple[Tensor | None, ...]:
    """`fp32_lm_head` in TRL, for one forward pass: the plugin's head gives the log-probs and the entropy."""
    given = SimpleNamespace(**inspect.signature(ChunkedLogProbFunction.forward).bind(None, *args).arguments)
    if given.score_ids is not None or not set(given.outputs) <= {"log_probs", "entropy"}:
        raise TimError(
            f"fp32_lm_head gives TRL the sampled tokens' log-probs and the entropy, but it asks for {given.outputs} or "
            "for score_ids. Use GRPOTrainer's own loss, or take fp32_lm_head out of the recipe"
        )
    scored.append(True)
    wants_entropy = "entropy" in given.outputs
    weight = given.weight
    bias = given.bias
    if vocab_size := getattr(given, "vocab_size", None):  # from TRL 1.21, for a head that is padded beyond it
        weight = weight[:vocab_size]
        bias = None if bias is None else bias[:vocab_size]
    log_probs, entropy = head_log_probs(
        given.hidden,
        weight,
        given.targets,
        given.temperature,
        bias=bias,
        scale=given.logit_scale,
        softcap=given.final_logit_softcapping,
        sets=None if given.support_ids is None else _sets(given.support_ids, given.targets),
        entropy=wants_entropy,
    )
    return log_probs, entropy if wants_entropy else None, None, None, None, None


def _sets(support: Tensor, targets: Tensor) -> SamplingSets:
    """`support` is padded with -1. TRL counts a token's own probability even where its row lacks the token."""
    ids = torch.cat([targets[:, None], support], 1)
    return SamplingSets(ids[ids >= 0].int(), (ids >= 0).sum(1, dtype=torch.int32))
