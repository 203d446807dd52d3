"""Builds a checkpoint's stock model without memory for its parameters, so that a rank allocates only its share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tim_plugin.errors import TimError
from tim_plugin.hf.types import Model, ModelConfig
from tim_plugin.serve.sharding import ShardSpec


def stock_config(path: str, overrides: Mapping[str, Any]) -> ModelConfig:
    """Returns a config of transformers' own class. The engines register classes of theirs with `AutoConfig`."""
    import transformers
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    model_type = transformers.PreTrainedConfig.get_config_dict(path)[0].get("model_type")
    if model_type not in CONFIG_MAPPING_NAMES:
        raise TimError(f"exact mode serves transformers' own models in vLLM and SGLang, and {model_type} is not one")
    config = getattr(transformers, CONFIG_MAPPING_NAMES[model_type]).from_pretrained(path)
    _override(config, overrides)
    return config


def _override(config: Any, overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        if isinstance(value, dict) and hasattr(getattr(config, key, None), "to_dict"):
            _override(getattr(config, key), value)
        else:
            setattr(config, key, value)


def build_skeleton(config: ModelConfig, dtype: torch.dtype) -> Model:
    """The parameters are on the meta device. The buffers, such as RoPE's frequencies, are real and on the host."""
    import transformers

    named = getattr(transformers, (config.architectures or [""])[0], None)
    if named and named.can_generate():
        build = named._from_config
    else:
        build = transformers.AutoModelForCausalLM.from_config
    with nn.modules.module.register_module_parameter_registration_hook(_on_meta), torch.device("cpu"):
        return build(config, dtype=dtype, attn_implementation="eager").eval()


def _on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
    if parameter.is_meta:
        return None
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def allocate(
    model: Model, cuts: Mapping[nn.Parameter, ShardSpec], dtype: torch.dtype, device: torch.device
) -> dict[str, ShardSpec]:
    """Gives each parameter zeroed memory for this rank's share. Returns the cuts under all of the parameters' names."""
    allocated: dict[nn.Parameter, nn.Parameter] = {}  # tied parameters stay tied
    named_cuts = {}
    for name, planned in list(model.named_parameters(remove_duplicate=False)):
        if cut := cuts.get(planned):
            named_cuts[name] = cut
        if planned not in allocated:
            shape = cut.take(planned).shape if cut else planned.shape
            allocated[planned] = nn.Parameter(torch.zeros(shape, dtype=dtype, device=device), requires_grad=False)
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, allocated[planned])
    model.to(device)
    return named_cuts
