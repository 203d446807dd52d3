"""Loads Hugging Face models and their parts, with errors that name what could not be loaded."""

import copy
import importlib
import json
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tim_plugin.errors import TimError
from tim_plugin.hf.sharded import hugging_face_folder, sharded_weights
from tim_plugin.hf.types import Model, ModelConfig
from tim_plugin.releases import is_before

# The first whose mask builders are given lengths and offsets, as exact mode and the paged cache expect.
OLDEST_TRANSFORMERS = "5.4"


def require_transformers() -> ModuleType:
    fix = f"pip install 'transformers>={OLDEST_TRANSFORMERS}'"
    try:
        import transformers
    except ImportError as error:
        raise TimError(f"loading a model needs transformers: {fix}") from error
    if is_before(transformers.__version__, OLDEST_TRANSFORMERS):
        raise TimError(f"transformers {transformers.__version__} is too old: {fix}")
    return transformers


def load_pretrained(kind: str, name: str | Path, trust_remote_code: bool = False, **options: object) -> Any:
    """Returns `transformers.KIND.from_pretrained(name)`."""
    transformers = require_transformers()
    transformers.utils.logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    except Exception as error:  # transformers, safetensors and the hub each have their own
        raise TimError(f"{kind} cannot load {name}: {error}") from error


def load_image_processor(name: str | Path, trust_remote_code: bool = False) -> Any:
    """It works without torchvision, but transformers' top level offers it only with that."""
    require_transformers()
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        with suppress(Exception):  # it takes some processors to need torchvision that do not, such as SmolVLM's
            family = load_pretrained("AutoConfig", name, trust_remote_code).model_type
            module = importlib.import_module(f"transformers.models.{family}.image_processing_pil_{family}")
            return getattr(module, module.__all__[0]).from_pretrained(name)
        raise TimError(f"AutoImageProcessor cannot load {name}: {error}") from error


def _model_kind(config: ModelConfig, with_tower: bool) -> str:
    """Returns the class that loads it. Some vision-language models can be loaded without their vision tower."""
    transformers = require_transformers()
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if takes_images and (with_tower or not is_causal):
        return "AutoModelForImageTextToText"
    return "AutoModelForCausalLM"


def load_model(
    name: str | Path,
    dtype: torch.dtype | str,
    device: str = "cpu",
    trust_remote_code: bool = False,
    with_tower: bool = False,
    **options: object,
) -> Model:
    """Returns a causal language model without dropout. A PEFT adapter's folder gives its base with the adapter merged.

    The `device` "auto" spreads it over all GPUs. `with_tower` insists on the vision tower, if it has one.
    """
    if device == "auto":
        device = ""
        options = options | {"device_map": "auto"}
    else:
        require_device(device)
    base = adapter_base(name)
    folder = hugging_face_folder(name)
    config = options.get("config") or load_pretrained("AutoConfig", base or folder, trust_remote_code)
    kind = _model_kind(config, with_tower)
    if weights := sharded_weights(name):
        model = _from_weights(kind, folder, weights, dtype, trust_remote_code, options)
    else:
        model = load_pretrained(kind, base or folder, trust_remote_code, dtype=dtype, **options)
    if any(weight.is_meta for weight in model.parameters()):
        raise TimError(f"{name} does not fit the GPUs. Pass --device cpu")
    if base:
        try:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, name).merge_and_unload()
        except Exception as error:
            raise TimError(f"cannot load the adapter {name}: {error}") from error
    return (model.to(device) if device else model).eval()


def _from_weights(
    kind: str,
    folder: str | Path,
    weights: dict[str, Tensor],
    dtype: torch.dtype | str,
    trusted: bool,
    options: dict[str, Any],
) -> Model:
    config = load_pretrained("AutoConfig", folder, trusted)
    if dtype == "auto":  # the config's is that of the model which the run started from
        dtype = max(weights.values(), key=Tensor.numel).dtype
    model_class = type(skeleton(getattr(require_transformers(), kind), config, trusted))
    options = options | {"config": config, "state_dict": weights, "dtype": dtype, "output_loading_info": True}
    try:
        model, report = model_class.from_pretrained(None, **options)
    except Exception as error:
        raise TimError(f"the shards do not fit the config in {folder}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise TimError(f"the shards beside {folder} lack {len(missing)} tensors, such as {missing[0]}")
    return model


class _OnlyMeta(torch.overrides.TorchFunctionMode):
    """Some layers name their device, as Qwen3.5's norm does under `fla`. That would cost GPU 0 a whole context."""

    def __torch_function__(
        self, func: Any, types: object, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None and not str(kwargs["device"]).startswith("cpu"):
            kwargs["device"] = "meta"
        return func(*args, **kwargs)


def skeleton(auto_class: Any, config: ModelConfig, trust_remote_code: bool) -> Model:
    """Returns the model without its weights, which takes no memory."""
    options = {"attn_implementation": "eager", "trust_remote_code": trust_remote_code}
    try:
        with torch.device("meta"), _OnlyMeta():
            return auto_class.from_config(copy.deepcopy(config), **options)
    except Exception as error:  # a checkpoint's own code can raise anything
        raise TimError(f"cannot build the model {config.model_type} to look at its layers: {error!r:.300}") from error


def buffers_of_type(model: Model, dtype: torch.dtype) -> set[str]:
    """Returns the buffers that would have the 16-bit `dtype` had the model been loaded in it.

    RoPE's frequencies would not.
    """
    try:
        with torch.device("meta"), _OnlyMeta():
            empty = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype, attn_implementation="eager")
    except Exception as error:  # a checkpoint's own code can raise anything
        raise TimError(f"cannot build {type(model).__name__} in {dtype}: {error!r:.300}") from error
    kept = set(empty._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        kept |= set(empty._keep_in_fp32_modules or ())
    names = [name for name, buffer in empty.named_buffers(remove_duplicate=False) if buffer.dtype == dtype]
    return {name for name in names if not any(fnmatch(name, f"*{pattern}*") for pattern in kept)}


def native_config(config: ModelConfig) -> ModelConfig | None:
    """Returns the same settings for transformers' own class of this architecture, if it has one."""
    import transformers

    if (model_class := getattr(transformers, config.architectures[0], None)) is None:
        return None
    settings = {key: value for key, value in config.to_dict().items() if key not in ("auto_map", "model_type")}
    return model_class.config_class(**settings)


def adapter_base(name: str | Path) -> str | None:
    """Returns the model that the adapter in this folder goes on, if it holds one."""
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


def require_device(device: str) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise TimError(f"--device {device} is not available: {error}") from None
