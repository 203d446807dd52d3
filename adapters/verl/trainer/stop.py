"""Saves a checkpoint before `guard: stop` ends a run, and names the one to resume from."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from tim_adapters.verl import compat, workers
from tim_plugin.align.shadow import shadowed
from tim_plugin.doctor.checkpoints import Checkpoints
from tim_plugin.errors import describe
from tim_plugin.guard.checkpoints import CheckpointLog

_LATEST = "latest_checkpointed_iteration.txt"
# With these, a save deletes older checkpoints, which may be the only sound ones.
_KEEP_ALL = {"max_actor_ckpt_to_keep": None, "max_critic_ckpt_to_keep": None, "remove_previous_ckpt_in_save": False}


class LastCheckpoint:
    def __init__(self, trainer: Any, checkpoints: CheckpointLog) -> None:
        self._trainer = trainer
        self._checkpoints = checkpoints
        self._folder = Path(trainer.config.trainer.default_local_dir).absolute()
        self._data_state: object = None
        self._outcome: str | None = None

    def note_step_end(self) -> None:
        """A stop comes once the next prompts have been drawn, and a resume is to draw them again."""
        if loader := getattr(self._trainer, "train_dataloader", None):
            self._data_state = loader.state_dict()

    def save(self, step: int, is_mid_step: bool) -> None:
        """The weights are those after this step's update. Only the first call saves, and none raises.

        Say `is_mid_step` if the next step has drawn its prompts.
        """
        if self._outcome is not None:
            return
        self._outcome = ""
        if step < 1 or step in self._checkpoints.known:
            return
        try:
            self._save(step, self._data_state if is_mid_step else None)
            self._outcome = f"The weights after step {step} are saved. "
        except Exception as error:
            self._checkpoints.known.pop(step, None)
            self._outcome = f"Saving the weights after step {step} failed: {describe(error)}. "

    def advice(self) -> str:
        known = self._checkpoints.known
        on_disk = Checkpoints.find(self._folder) or Checkpoints()
        kept = [step for step in on_disk.steps if known.get(step)]
        outcome = self._outcome or ""
        if not kept and self._trainer.config.trainer.resume_mode == "resume_path" and any(known.values()):
            return f"{outcome}Once the cause is fixed, resume from where this launch did."
        if not kept:
            return (
                f"{outcome}No checkpoint in {self._folder} is known to be trained only on sound batches. Once the "
                "cause is fixed, start again with trainer.resume_mode=disable"
            )
        return (
            f"{outcome}global_step_{max(kept)} is the latest checkpoint that was trained on no batch with a known "
            f"fault. Once the cause is fixed, resume with {on_disk.resume_overrides(max(kept))}"
        )

    def _save(self, step: int, data_state: object) -> None:
        trainer = self._trainer
        for key, value in _KEEP_ALL.items():
            OmegaConf.update(trainer.config, f"trainer.{key}", value, force_add=True)
        latest = self._folder / _LATEST
        named_before = latest.read_bytes() if latest.exists() else None
        with ExitStack() as stack:
            stack.enter_context(shadowed(trainer, compat.checkpoint_counter(trainer), step))
            if data_state is not None:
                stack.enter_context(shadowed(trainer.train_dataloader, "state_dict", lambda: data_state))
            trainer._save_checkpoint()
        if OmegaConf.select(trainer.config, "actor_rollout_ref.actor.checkpoint.async_save"):
            workers.call_each(trainer.actor_rollout_wg.workers, _finish_saving)
        # An asynchronous trainer saves the rollouts that wait, which may come from the broken engine.
        shutil.rmtree(self._folder / f"global_step_{step}" / "transfer_queue", ignore_errors=True)
        if not self._checkpoints.is_sound(step):  # so that `resume_mode=auto` does not take it
            latest.unlink(missing_ok=True)
            if named_before is not None:
                latest.write_bytes(named_before)


def _finish_saving(_: object) -> None:
    from megatron.core.dist_checkpointing.strategies.base import async_calls

    async_calls.maybe_finalize_async_calls(blocking=True)
