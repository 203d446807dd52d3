"""What an engine is told of the model that it is to serve. It travels in the engine's overrides of the config."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

# The name under which the model is registered with vLLM and SGLang.
ARCHITECTURE = "TimExactForCausalLM"
HYBRID_ARCHITECTURE = "TimExactHybridForCausalLM"  # vLLM asks the class whether it has recurrent layers
KEY = "tim_exact"


@dataclass(frozen=True)
class ServeOptions:
    # The trainer's changes to the checkpoint's config.
    overrides: dict[str, Any] = field(default_factory=dict)
    fp32_lm_head: bool = False
    # The logits are divided by this, ahead of each request's own temperature.
    temperature: float = 1.0
    # Whether a log-prob is normalised over the tokens that top-k and top-p kept.
    keeps_sets: bool = False
    expert_parallel: bool = False
    # The arguments of the trainer's `LoraConfig`, or the folder of the adapter that it starts from.
    adapter: dict[str, Any] | str | None = None

    def as_overrides(self) -> dict[str, object]:
        """Returns them for vLLM's `hf_overrides` or SGLang's `json_model_override_args`."""
        return {"architectures": [ARCHITECTURE], KEY: json.dumps(asdict(self))}

    @classmethod
    def of(cls, config: object) -> "ServeOptions":
        """Reads them from the config that an engine has applied those overrides to."""
        return cls(**json.loads(getattr(config, KEY, "{}")))
