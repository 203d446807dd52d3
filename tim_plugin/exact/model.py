"""Installs the batch-invariant kernels on one instance of a stock Hugging Face model."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from tim_plugin.errors import TimError
from tim_plugin.exact import deltanet, experts, kernels
from tim_plugin.exact.mode import exact_kernels, stock_kernels
from tim_plugin.exact.spans import ATTENTION, Spans, packed_by, spans_from_mask
from tim_plugin.exact.unsupported import unsupported_reason
from tim_plugin.hf.loading import require_transformers
from tim_plugin.hf.structure import is_packed_experts, is_whole_model, whole_models
from tim_plugin.hf.types import Model

_SWITCH_OFF = "Switch exact mode off"


def make_exact(model: Model) -> None:
    """Make each token's logits independent of the batch, the padding, the packing and the cache, in place.

    Parameters keep their names, types and values. The model computes in their type, whatever autocast says.
    """
    if is_exact(model):
        return
    check_supported(model)
    from transformers import AttentionInterface, AttentionMaskInterface, GradientCheckpointingLayer, PreTrainedConfig

    for whole in whole_models(model):
        # Newer transformers loads kernels from its hub by default, and puts them back at each `train` and `eval`.
        if getattr(whole, "use_kernels", False) and hasattr(whole, "reset_kernels"):
            whole.reset_kernels()
    towers = [whole.visual for whole in whole_models(model) if "visual" in whole._modules]
    unused = {module for tower in towers for module in tower.modules()}
    modules = [module for module in model.modules() if module not in unused]
    forwards = {module: forward for module in modules if (forward := _forward_for(module))}
    for name, module in model.named_modules():
        if module in forwards and "forward" in vars(module) and forwards[module] is not _scoped:
            raise TimError(f"another library has replaced the forward of {name}. Switch that or exact mode off")
    AttentionInterface.register(ATTENTION, _attention)
    AttentionMaskInterface.register(ATTENTION, spans_from_mask)
    copies: dict[int, object] = {}  # other models may have been built from the same config object
    for module in modules:
        if isinstance(vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(module.config, copies)
            module.config._attn_implementation = ATTENTION
        if isinstance(module, GradientCheckpointingLayer):
            module.register_forward_pre_hook(_scope_recompute)
        if hasattr(module, "_maybe_slice_kv_shared_inputs"):  # newer Gemma 4 would cut its masks as it does tensors
            vars(module)["_maybe_slice_kv_shared_inputs"] = _unsliced
    for tower in towers:  # veRL runs it on a blank image and multiplies the result by 0
        vars(tower)["forward"] = functools.partial(_unscoped, tower.forward)
    adapted = deltanet.adapted_forwards(model)
    for module, forward in forwards.items():
        # A partial follows deepcopy, and `generate` reads the signature through __wrapped__.
        if forward is _scoped:
            stock = module.forward
            inner = adapted.get(module, stock)
            if is_whole_model(type(module)):
                inner = functools.partial(_model_forward, inner)
            vars(module)["forward"] = functools.partial(_scoped, inner)
            module.forward.__wrapped__ = stock
        else:
            vars(module)["forward"] = functools.partial(_scoped, functools.partial(forward, module))


def is_exact(model: nn.Module) -> bool:
    return any(getattr(vars(module).get("forward"), "func", None) is _scoped for module in whole_models(model)[:1])


def kernels_of(model: nn.Module) -> AbstractContextManager[None]:
    """Returns a context for turning `model`'s logits into log-probs: exact if the model is."""
    return exact_kernels() if is_exact(model) else nullcontext()


def check_supported(model: nn.Module) -> None:
    """Refuse what is known not to be batch-invariant. A model on the meta device will do."""
    if not whole_models(model):
        raise TimError(f"exact mode needs a Hugging Face model; got {type(model).__name__}")
    require_transformers()
    if reason := unsupported_reason(model):
        raise TimError(f"{whole_models(model)[0].config.model_type} cannot be made exact: {reason}. {_SWITCH_OFF}")


def _forward_for(module: nn.Module) -> Callable[..., object] | None:
    from transformers import GradientCheckpointingLayer, PreTrainedModel
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    name = type(module).__name__
    # Checkpointing runs a layer again outside the model's forward.
    if isinstance(module, PreTrainedModel | GradientCheckpointingLayer):
        return _scoped
    if is_packed_experts(module):
        return experts.packed_experts
    if deltanet.is_delta_net(module):
        return deltanet.gated_delta_net
    # Newer transformers gives Granite the standard experts, and has neither of these.
    if name.startswith("GraniteMoe") and name.endswith("MoE") and hasattr(module, "input_linear"):
        return experts.granite_moe
    if name.startswith("GraniteMoe") and name.endswith("TopKGating"):
        return experts.granite_router
    # These would be exact as they are, in several passes over memory instead of one.
    if name == "NewGELUActivation":
        return _gelu_tanh
    if name.endswith("RMSNorm") and _code(type(module)) == _code(LlamaRMSNorm):
        return _rms_norm
    return None


def _code(cls: type[nn.Module]) -> tuple[object, ...]:
    code = inspect.unwrap(cls.forward).__code__
    return code.co_code, code.co_names, code.co_consts


def _scoped(forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with exact_kernels():
        return forward(*args, **kwargs)


def _unscoped(forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with stock_kernels():
        return forward(*args, **kwargs)


def _model_forward(forward: Callable[..., object], /, *args: object, **kwargs: Any) -> object:
    if kwargs.get("pixel_values") is not None or kwargs.get("pixel_values_videos") is not None:
        raise TimError(f"exact mode takes text only, but this batch has images or videos. {_SWITCH_OFF}")
    with packed_by(kwargs.get("position_ids") if kwargs.get("attention_mask") is None else None):
        return forward(*args, **kwargs)


def _scope_recompute(layer: Any, _: object) -> None:
    """Newer transformers checkpoints inside a layer's forward, so the recompute does not pass through ours."""
    checkpoint = vars(layer).get("_gradient_checkpointing_func")
    if checkpoint and getattr(checkpoint, "func", None) is not _checkpoint_scoped:
        layer._gradient_checkpointing_func = functools.partial(_checkpoint_scoped, checkpoint)


def _checkpoint_scoped(checkpoint: Any, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return checkpoint(functools.partial(_scoped, forward), *args, **kwargs)


def _unsliced(*inputs: object, **_: object) -> tuple[object, ...]:
    return inputs[:4]


def _rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    return nn.functional.rms_norm(hidden_states, module.weight.shape, module.weight, module.variance_epsilon)


def _gelu_tanh(_: nn.Module, input: Tensor) -> Tensor:
    return nn.functional.gelu(input, approximate="tanh")


def token_rows(states: Tensor) -> Tensor:
    """Returns transformers' [batch, heads, tokens, width] as [batch · tokens, heads, width]."""
    return states.transpose(1, 2).flatten(0, 1)


def attention_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments of `kernels.attention`, from those that transformers gives an attention
    function.
    """
    return {"cap": keywords.get("softcap"), "sinks": keywords.get("s_aux")}


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    **keywords: object,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Spans):
        raise TimError("exact attention takes a [batch, tokens] attention_mask or packed position_ids, not a 4-D mask")
    if dropout:
        raise TimError(f"attention dropout is {dropout}, which no rollout can reproduce. Set it to 0 in the config")
    scale = scaling or q.shape[-1] ** -0.5
    rows = (token_rows(q), token_rows(k), token_rows(v))
    out = kernels.attention(*rows, attention_mask, scale, **attention_options(keywords))
    return out.unflatten(0, (len(q), -1)), None
