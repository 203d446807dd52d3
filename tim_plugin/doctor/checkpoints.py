"""The checkpoints of a veRL run, and the commands that resume from one or measure it."""

import os
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tim_plugin.config.overrides import override_value
from tim_plugin.hf.sharded import hugging_face_folder

_NAME = re.compile(r"global_step_([0-9]{1,12})")
_UNKNOWN_FOLDER = Path("CHECKPOINTS")
# veRL's merger leaves a LoRA adapter beside the base weights, and does not say which model it goes on.
_FOLD_ADAPTER = (
    "import sys, peft, transformers as t; _, base, out = sys.argv; "
    "t.AutoTokenizer.from_pretrained(base).save_pretrained(out); "
    'peft.PeftModel.from_pretrained(t.AutoModelForCausalLM.from_pretrained(base), base + "/lora_adapter")'
    ".merge_and_unload().save_pretrained(out)"
)


@dataclass(frozen=True)
class Checkpoints:
    """The `steps` at which the run saved into `folder`.

    Attributes:
        are_here: they were found on this machine. Otherwise a log says that they were saved.
        soundness: for those that the run's record knows, whether each was trained only on sound batches.
    """

    steps: Collection[int] = ()
    folder: Path | None = None
    are_here: bool = False
    soundness: Mapping[int, bool] = field(default_factory=dict)

    @classmethod
    def find(cls, folder: Path) -> "Checkpoints | None":
        try:
            names = [match for name in os.listdir(folder) if (match := _NAME.fullmatch(name))]
        except (OSError, ValueError):
            return None
        steps = [int(match[1]) for match in names if not _is_pruned(folder / match[0])]
        return cls(sorted(steps), folder.absolute(), are_here=True) if names else None

    def latest_sound(self, last_step: int) -> int | None:
        """Only checkpoints up to that step count.

        One that is recorded as sound goes before one of which nothing is recorded.
        """
        usable = [step for step in self.steps if step <= last_step and self.soundness.get(step, True)]
        return max(usable, key=lambda step: (step in self.soundness, step), default=None)

    def path(self, step: int | str) -> Path:
        folder = self.folder or _UNKNOWN_FOLDER
        return folder / f"global_step_{step}"

    def resume_overrides(self, step: int) -> str:
        path = override_value(self.path(step))
        return shlex.join(["trainer.resume_mode=resume_path", f"trainer.resume_from_path={path}"])

    def probe_commands(self, step: int | str) -> list[str]:
        """`tim probe` reads FSDP's shards and Hugging Face weights. Any other checkpoint is merged first."""
        checkpoint = self.path(step)
        actor = checkpoint / "actor"
        merged = f"merged_step_{step}"
        is_megatron = os.path.isdir(actor / "dist_ckpt") or os.path.isdir(actor / "model" / "dist_ckpt")
        has_lora = os.path.exists(actor / "lora_train_meta.json") or os.path.exists(actor / "lora_adapter")
        commands = [["tim", "probe", _as_argument(checkpoint)]]
        if is_megatron and not any(Path(hugging_face_folder(checkpoint)).glob("*.safetensors")):
            commands = [_merge("megatron", actor, merged), ["tim", "probe", merged]]
        elif has_lora and not is_megatron:
            base = f"{merged}_base"
            fold = ["python", "-c", _FOLD_ADAPTER, base, merged]
            commands = [_merge("fsdp", actor, base), fold, ["tim", "probe", merged]]
        return [shlex.join(command) for command in commands]


def _is_pruned(checkpoint: Path) -> bool:
    """`max_actor_ckpt_to_keep` removes the weights, and leaves the data loader's state."""
    return os.path.exists(checkpoint / "data.pt") and not os.path.exists(checkpoint / "actor")


def _merge(backend: str, actor: Path, target: str) -> list[str]:
    options = ["--backend", backend, "--local_dir", _as_argument(actor), "--target_dir", target]
    return ["python", "-m", "verl.model_merger", "merge", *options]


def _as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)
