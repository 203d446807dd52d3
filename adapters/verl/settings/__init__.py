"""Reading a launch: what it asks for, what conflicts with that, and which of veRL's settings follow."""

from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from tim_plugin import TimConfig, TimError

ROOT = "actor_rollout_ref"
SWITCHES = ("routing_replay", "fp32_lm_head", "sampling_replay", "fp32_router", "match_quantization", "score_centering")


@dataclass(frozen=True)
class Launch:
    """veRL's config and ours. Keys are those under `actor_rollout_ref`, and are set only at start-up."""

    config: DictConfig
    tim: TimConfig

    def get(self, key: str) -> Any:
        return OmegaConf.select(self.config, f"{ROOT}.{key}")

    def set(self, key: str, value: object) -> None:
        OmegaConf.update(self.config, f"{ROOT}.{key}", value, force_add=True)

    def enable_in_workers(self, variable: str) -> None:
        OmegaConf.update(self.config, f"ray_kwargs.ray_init.runtime_env.env_vars.{variable}", "1", force_add=True)

    def refuse(self, switches: tuple[str, ...], what: str, fix: str) -> None:
        """Raise if one of these switches is on."""
        for switch in switches:
            if getattr(self.tim, switch):
                value = "=kept_set" if getattr(self.tim, switch) == "kept_set" else ""
                raise TimError(f"tim.{switch}{value} does not work with {what}. {fix}, or set ++tim.{switch}=false")

    @property
    def truncates(self) -> bool:
        return self.get("rollout.top_p") < 1 or self.get("rollout.top_k") > 0

    @property
    def top_log_probs(self) -> int:
        """Returns how many the engine is to return for each sampled token."""
        return self.tim.score_centering.top_k if self.tim.score_centering else 0

    @property
    def drafts_with_mtp(self) -> bool:
        return bool(self.get("model.mtp.enable") and self.get("model.mtp.enable_rollout"))

    @property
    def has_adapter(self) -> bool:
        """Returns whether the engine gets a LoRA adapter, and not weights with one merged in."""
        return bool(self.get("model.lora_rank") or self.get("model.lora.rank")) and not self.get("model.lora.merge")

    @property
    def distills(self) -> bool:
        return bool(OmegaConf.select(self.config, "distillation.enabled"))


def line(side: str, text: str) -> str:
    """Returns one of the lines that start-up prints."""
    return f"  tim | {side:<7} | {text}"
