"""A model's settings: reading them from its config, and running the model with other values for a while."""

import copy
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tim_plugin.errors import TimError
from tim_plugin.hf.structure import is_whole_model, plain_modules, whole_models
from tim_plugin.hf.types import Model, ModelConfig

# A key with a dot lies in a nested table, such as `rope_parameters.factor`.
Settings = dict[str, Any]
# No forward pass in evaluation mode depends on these, or every framework sets them in its own way.
_INERT = re.compile(
    r"^_|token_id|dtype|use_cache|version|architectures|initializer|^output_(?!logit|mult)|return_dict|label"
    r"|problem_type|chunk_size|is_(en|de)coder|_loss|summary_|tie_|^max_(position|window)|^n_(positions|ctx)|auto_map"
    r"|pretraining_tp|quantization_config|task_specific|dropout|pdrop|layerdrop|jitter|nextn|mtp|kernel"
    r"|gradient_check|implementation"
)
_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
# Each with the power at which it multiplies the logits.
_SCALES = {"logits_scaling": -1, "logit_scale": 1, "lm_head_multiplier": 1, "output_multiplier": 1}
# For the names of each kind of module, the keys that it reads. A key counts for the first kind that fits.
_KEYS = {
    "norm": "_eps|epsilon|(residual|embedding)_multiplier",
    r"(attn|attention)$": "att(n|ention)|rope|rotary|window|qkv|qk_",
    r"(mlp|moe|feed_forward)$": "expert|rout|topk|moe|act|swiglu",
}
NO_WINDOW = 1 << 24
_USUAL_EPSILONS = (1e-5, 1e-6)
_OTHER_EPSILONS = (1e-12, 1e-4, 1e-3)
_USUAL_CAPS = (30.0, 50.0)
_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "quick_gelu", "relu")
_PLAIN = bool | int | float | str | None


@dataclass(frozen=True)
class HeadSettings:
    """The logits are cap · tanh(scale · the head's output / cap). The keys are the config's names for the two."""

    scale: float = 1.0
    cap: float | None = None
    scale_key: str = ""
    cap_key: str = ""

    @classmethod
    def of(cls, settings: Settings) -> "HeadSettings":
        scale, cap = (next((key for key in keys if settings.get(key)), "") for keys in (_SCALES, _CAPS))
        power = 1 if settings.get("model_type") == "hyperclovax" else _SCALES.get(scale, 1)  # it multiplies by any
        return cls(settings.get(scale, 1.0) ** power, settings.get(cap), scale, cap)

    def apply(self, outputs: Tensor) -> Tensor:
        logits = outputs if self.scale == 1 else outputs * self.scale
        return (logits / self.cap).tanh() * self.cap if self.cap else logits


def read_settings(config: ModelConfig, with_lists: bool = False) -> Settings:
    """Returns the settings that may bear on the language model's log-probs. Lists of plain values come as tuples."""

    def flat(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in table.items():
            if _INERT.search(str(key)):
                continue
            if isinstance(value, Mapping):
                yield from flat(value, f"{prefix}{key}.")
            elif isinstance(value, _PLAIN):
                yield f"{prefix}{key}", value
            elif with_lists and isinstance(value, list | tuple) and all(isinstance(item, _PLAIN) for item in value):
                yield f"{prefix}{key}", tuple(value)

    return dict(flat(config.get_text_config().to_dict(), ""))


def in_words(key: str, value: object, declared: object) -> str:
    if value is None or value == NO_WINDOW:
        return f"{key}={reprlib.repr(declared)} is left out"
    if isinstance(value, tuple):
        return f"every entry of {key} is {value[0]}"
    if isinstance(value, float):
        return f"{key} is {value:g}, not {declared}"
    return f"{key} is {value}, not {declared}"


def is_applied_by(key: str, module: str) -> bool:
    """Returns whether a setting belongs to the kind of module with this name."""
    kinds = [kind for kind, pattern in _KEYS.items() if re.search(pattern, key)]
    return any(re.search(kind, module) for kind in kinds[:1])


def omissions(settings: Settings) -> list[tuple[str, Any]]:
    """Returns each setting, with the values that it takes in effect where a framework does not read it."""
    from transformers import AutoConfig

    defaults = {}
    with suppress(Exception):  # transformers may not know the model
        defaults = read_settings(AutoConfig.for_model(settings["model_type"]))
    head = HeadSettings.of(settings)
    found = []
    width = settings.get("head_dim") or settings.get("hidden_size", 1) // settings.get("num_attention_heads", 1)
    for key, value in settings.items():
        if value is None or key in (head.scale_key, head.cap_key, "model_type"):
            continue
        others = list(_neutral(key, value, width))
        if "." in key and not key.endswith(("rope_type", "rope_theta")):  # the model's code then has its own default
            others.append(None)
        # Whole numbers are sizes, but config.json may also write a float without its point.
        if isinstance(defaults.get(key), float | str) and "rope_type" not in key:
            others.append(defaults[key])
        found += [(key, other) for other in dict.fromkeys(others) if other != value]
    return found


def additions(settings: Settings) -> list[tuple[str, Any]]:
    """Returns values that a side may turn on or put in, where the config has none or another."""
    found: list[tuple[str, Any]] = []
    for key, value in settings.items():
        if re.search("(hidden_act|activation)(_function|ivation)?$", key) and isinstance(value, str):
            found += [(key, other) for other in _ACTIVATIONS if other != value]
        elif re.search("experts_per_tok|moe_top_?k", key) and value:
            found += [(key, other) for other in sorted({1, value - 1, value + 1, 2 * value} - {0, value})]
        elif value is None and "softcap" in key and key not in _CAPS:
            found += [(key, cap) for cap in _USUAL_CAPS]
        elif re.search("_eps$|epsilon$", key) and value:
            found += [(key, other) for other in _OTHER_EPSILONS if other != value]
    return found


def _neutral(key: str, value: Any, head_width: int) -> tuple[Any, ...]:
    if isinstance(value, tuple):  # a value for each layer or frequency, of which a side uses one for all
        if any(isinstance(item, float) for item in value):
            return ((1.0,) * len(value),)
        if len(set(value)) == 2:
            return tuple((item,) * len(value) for item in dict.fromkeys(value))
        return ()
    if isinstance(value, bool):
        return (not value,)
    if key.endswith("rope_type"):
        return ("default",)
    if isinstance(value, str):
        return ()
    rules: dict[str, tuple[Any, ...]] = {
        "softcap|clip": (None,),
        "sliding_window$|_limit$": (NO_WINDOW,),
        "query_pre_attn_scalar": (head_width,),
        "attention_multiplier": (head_width**-0.5, 1.0),
        "_eps|epsilon": _USUAL_EPSILONS,
        "multiplier|scal(e|ing)|factor": (1.0,),
    }
    return next((values for pattern, values in rules.items() if re.search(pattern, key)), ())


class Variants:
    """Runs a live model as if it had been built from another config. Its weights stay as they are."""

    def __init__(self, model: Model) -> None:
        self._model = whole_models(model)[0]
        # FSDP gives a model a class of its own making.
        classes = (base for base in type(self._model).__mro__ if not base.__name__.startswith("FSDP"))
        self._class: Any = next(filter(is_whole_model, classes))
        self._built: dict[str, dict[tuple[str, str], Any]] = {}

    @contextmanager
    def applied(self, changes: Settings) -> Iterator[None]:
        """Raises `TimError` if no such model can be built, or it would have other weights."""
        before = self._attributes({})
        after = self._attributes(changes)
        if before[_SHAPES] != after[_SHAPES]:
            raise TimError(f"with {changes}, the model would have other weights")
        modules = plain_modules(self._model)
        config = self._model.config.get_text_config()
        with ExitStack() as stack:
            for key, value in _top_level(config, changes).items():
                stack.enter_context(assigned(config, key, value))
            for (name, attribute), value in after.items():
                if name in modules and not _same(value, before.get((name, attribute))):
                    stack.enter_context(assigned(modules[name], attribute, value))
            yield

    def departures(self) -> dict[tuple[str, str], tuple[Any, Any]]:
        """Returns the numbers in the modules that are not what the config gives: each as it is, and as it should be."""
        modules = plain_modules(self._model)
        found = {}
        for (name, attribute), wanted in self._attributes({}).items():
            actual = getattr(modules.get(name), attribute, wanted)
            if isinstance(wanted, float | bool | Tensor) and not _same(actual, wanted):
                found[name, attribute] = actual, wanted
        return found

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, the model is without the `departures`."""
        modules = plain_modules(self._model)
        with ExitStack() as stack:
            for (name, attribute), (_, wanted) in self.departures().items():
                stack.enter_context(assigned(modules[name], attribute, wanted))
            yield

    def _attributes(self, changes: Settings) -> dict[tuple[str, str], Any]:
        if (key := repr(changes)) not in self._built:
            config = copy.deepcopy(self._model.config)
            config._attn_implementation = "eager"
            try:
                for name, value in _top_level(config.get_text_config(), changes).items():
                    setattr(config.get_text_config(), name, value)
                with torch.device("meta"):
                    skeleton = self._class(config)
                self._built[key] = _derived(skeleton)
            except Exception as error:  # a model's own code can raise anything
                raise TimError(f"cannot build the model with {changes}: {error!r:.200}") from error
        return self._built[key]


_SHAPES = ("*", "shapes")


def _derived(skeleton: nn.Module) -> dict[tuple[str, str], Any]:
    """Returns what a model's constructors keep of its config: numbers, activations and rotary frequencies."""
    found: dict[tuple[str, str], Any] = {
        _SHAPES: {name: tensor.shape for name, tensor in skeleton.state_dict().items()}
    }
    for name, module in skeleton.named_modules():
        if "RotaryEmbedding" in type(module).__name__ and hasattr(module, "config"):
            module = type(module)(module.config)
            found |= {(name, key): values for key, values in module.named_buffers()}
        for key, value in vars(module).items():
            if isinstance(value, _PLAIN) and key not in ("training", "gradient_checkpointing") and key[0] != "_":
                found[name, key] = value
        for key, child in module.named_children():
            if "act" in key and not child.state_dict():
                found[name, key] = child
    return found


def _top_level(config: ModelConfig, changes: Settings) -> Settings:
    """Nested tables are copied, with their changes. In those, None takes the key out."""
    values: Settings = {}
    for key, value in changes.items():
        value = list(value) if isinstance(value, tuple) else value
        top, *path = key.split(".")
        if not path:
            values[top] = value
            continue
        table: Any = values.setdefault(top, copy.deepcopy(getattr(config, top)))
        for part in path[:-1]:
            table = table[part]
        table[path[-1]] = value
        if value is None:
            del table[path[-1]]
    return values


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return left.shape == right.shape and torch.allclose(left.float().cpu(), right.float().cpu(), 1e-5, 0)
    if isinstance(left, nn.Module):
        return type(left) is type(right)
    return not isinstance(left, Tensor) and not isinstance(right, Tensor) and left == right


@contextmanager
def assigned(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name, None)
    try:
        setattr(owner, name, value.to(before.device) if isinstance(before, Tensor) else value)
    except Exception as error:  # a config checks the types of its fields
        raise TimError(f"{name} cannot be {value}: {error!r:.200}") from error
    try:
        yield
    finally:
        setattr(owner, name, before)
