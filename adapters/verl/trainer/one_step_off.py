"""Hooks for veRL's one-step-off trainer: the older trainer, with each batch sampled during the update before it."""

from typing import Any

from verl import DataProto

from tim_adapters.patch import Original, patch
from tim_adapters.verl.compat import ONE_STEP_OFF_TRAINER, V0_TRAINER
from tim_adapters.verl.trainer import v0
from tim_adapters.verl.trainer.driver import Driver


class Hooks(v0.Hooks):
    def __init__(self, trainer: Any, driver: Driver) -> None:
        super().__init__(trainer, driver)
        self._first_step: int | None = None

    def _version(self) -> int:
        # A sync comes before the step's update and takes its number, so the first weights go out under two.
        step = self._step()
        self._first_step = self._first_step or step
        return step - 1 if step == self._first_step else step

    @patch(f"{ONE_STEP_OFF_TRAINER}.fit", expects=())
    async def _fit(self, original: Original) -> object:
        """Every recipe: sets up the workers."""
        with self._driver.attached(self._trainer, self._trainer.async_rollout_manager):
            return await original()

    @patch(f"{V0_TRAINER}._get_gen_batch", expects=("batch",))
    def _before_rollout(self, original: Original, batch: DataProto) -> DataProto:
        """Every recipe: checks the servers, once they have their first weights."""
        self._driver.check_servers(self._trainer.tokenizer)
        if self._driver.exact:
            self._driver.exact.skips_recompute(current=False)
        return original(batch)
