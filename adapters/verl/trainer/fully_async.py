"""Hooks for veRL's fully-async trainer, a Ray actor whose rollouts come from another, the rollouter.

A step is all the updates between two syncs, as in veRL's own log. Ray calls `fit` on the class, past any patch of one
trainer, so the workers are set up when the trainer is given its rollouter.
"""

import asyncio
from typing import Any

from verl import DataProto
from verl.utils.ray_utils import auto_await

from tim_adapters.patch import Original, patch
from tim_adapters.verl import compat, workers
from tim_adapters.verl.trainer import v0
from tim_adapters.verl.trainer.setup import Samplers


class Hooks(v0.Hooks):
    _fit = _before_rollout = None  # type: ignore[assignment]

    def _step(self) -> int:
        return self._trainer.current_param_version + 1

    def _end_update(self, output: DataProto) -> None:
        trainer = self._trainer
        step = self._step()
        if trainer.local_trigger_step == trainer.trigger_parameter_sync_step:
            # Straight to the logger: veRL would pool the last update's metrics with those of the next step.
            trainer.logger.log(data=self._driver.end_step(step), step=step)
        self._driver.flush()

    @patch(f"{compat.FULLY_ASYNC_TRAINER}._setup_hybrid_checkpoint_manager", expects=())
    async def _set_up(self, original: Original) -> None:
        """Every recipe: sets up the workers, the rollouter's among them."""
        trainer = self._trainer
        driver = self._driver
        await original()
        [samplers] = await asyncio.to_thread(workers.call_each, [trainer.rollouter], _samplers)
        await asyncio.to_thread(driver.attach, trainer, samplers)
        if driver.exact:
            driver.exact.skips_recompute(current=False)
        for manager in filter(None, (trainer.checkpoint_manager, trainer.hybrid_checkpoint_manager)):
            _check_after_sync.install(self, manager, on=manager)

    @patch(f"{compat.FULLY_ASYNC_TRAINER}._fit_save_checkpoint", expects=("force",))
    def _close(self, original: Original, force: bool = False) -> object:
        """Every recipe: gives the closing verdict after the last save, which is the only one that is forced."""
        result = original(force=force)
        if force:
            self._driver.close()
        return result

    def check_servers(self, manager: Any) -> None:
        self._driver.check_servers(self._trainer.tokenizer, [replica.server_handle for replica in manager.replicas])


@patch(f"{compat.SYNC_MANAGER}.update_weights", expects=(), outermost=auto_await)
async def _check_after_sync(
    hooks: Hooks, manager: object, original: Original, *args: object, **kwargs: object
) -> object:
    """Every recipe, fully async: checks each server once it has its first weights."""
    result = await original(*args, **kwargs)
    await asyncio.to_thread(hooks.check_servers, manager)
    return result


def _samplers(rollouter: Any) -> Samplers:
    """This includes the servers that share the trainer's devices, which join the others only at times."""
    hybrid = [replica.server_handle for replica in rollouter.llm_server_manager.hybrid_replicas.values()]
    servers = list(dict.fromkeys([*compat.rollout_servers(rollouter), *hybrid]))
    return Samplers.of(rollouter.async_rollout_manager, servers)
