"""Hooks for veRL's older trainer (`trainer.use_v1=false`), whose batches are padded and held by the driver."""

from typing import Any

import torch
from omegaconf import OmegaConf
from verl.trainer.ppo.ray_trainer import RayPPOTrainer

from tim_adapters.verl.agent.trace import read_trace
from tim_adapters.verl.fields import ROW_FIELD, TRACE_FIELD, WEIGHTS_FIELD
from tim_adapters.verl.trainer.driver import Driver, require_log_probs
from tim_adapters.verl.trainer.exact import ExactRun
from tim_plugin.data.batch import fill_unusable
from tim_plugin.data.rollouts import Rollouts

_SAMPLED_FIELD = "tim_sampled"


class Hooks(RayPPOTrainer):
    tim: Driver
    tim_exact: ExactRun | None = None

    def fit(self) -> Any:
        with self.tim.attached(self, self.async_rollout_manager):
            if self.tim_exact:
                self.tim_exact.attach(self)
            return super().fit()

    def _get_gen_batch(self, batch: Any) -> Any:
        self.tim.check_servers(self.tokenizer)  # they are asleep when `fit` starts
        if self.tim_exact:
            self.tim_exact.self_test()
            skips = self.tim_exact.skips_recompute(current=True)  # this trainer syncs before every rollout
            OmegaConf.update(self.config, "algorithm.rollout_correction.bypass_mode", skips, force_add=True)
        return super()._get_gen_batch(batch)

    def _compute_old_log_prob(self, batch: Any) -> Any:
        batch.batch[_SAMPLED_FIELD] = batch.batch["response_mask"]  # veRL's own rejection replaces that field
        return super()._compute_old_log_prob(batch)

    def _compute_ref_log_prob(self, batch: Any) -> Any:
        output = super()._compute_ref_log_prob(batch)
        if self.tim.settings.bypass:  # a KL penalty in the reward is on old - ref
            batch.batch["old_log_probs"] = fill_unusable(batch.batch["old_log_probs"], output.batch["ref_log_prob"])
        return output

    def _update_critic(self, batch: Any) -> Any:
        output = super()._update_critic(batch)
        if self.config.trainer.critic_warmup > self.global_steps:  # no actor update follows
            _weigh(self, batch)
            output.meta_info["metrics"].update(_end_step(self))
        return output

    def _update_actor(self, batch: Any) -> Any:
        batch.batch[WEIGHTS_FIELD] = _weigh(self, batch)
        if self.tim.settings.bypass:
            batch.batch[ROW_FIELD] = torch.arange(len(batch))
        output = super()._update_actor(batch)
        self.tim.after_update()
        output.meta_info["metrics"].update(_end_step(self))
        return output


def _end_step(trainer: Hooks) -> dict[str, float]:
    metrics = trainer.tim.end_step()
    if trainer.tim_exact:
        trainer.tim_exact.end_step(metrics, trainer.global_steps)
    return metrics


def _weigh(trainer: Hooks, batch: Any) -> torch.Tensor:
    with trainer.tim.timed():
        data = batch.batch
        require_log_probs(data)
        attended = data["attention_mask"].bool()
        token_ids = data["input_ids"][attended].split(attended.sum(-1).tolist())
        traces = batch.non_tensor_batch.get(TRACE_FIELD, [None] * len(batch))
        layout = trainer.tim.layout

        def load_routes(rows: list[int]) -> list[torch.Tensor]:
            assert layout
            return [data["routed_experts"][row][attended[row]].to(layout.dtype) for row in rows]

        rollouts = Rollouts(
            ids=[f"{uid}_{row}" for row, uid in enumerate(batch.non_tensor_batch["uid"])],
            token_ids=token_ids,
            prompt_lengths=attended[:, : data["prompts"].shape[1]].sum(-1).tolist(),
            mask=data.pop(_SAMPLED_FIELD, data["response_mask"]),
            rollout_log_probs=data["rollout_log_probs"],
            old_log_probs=None if trainer.tim.settings.bypass else data["old_log_probs"],
            advantages=data["advantages"],
            audits=list(map(read_trace, traces, token_ids)),
            trainer_version=trainer.global_steps - 1,
            load_routes=load_routes if layout else None,
        )
        return trainer.tim.before_update(rollouts, trainer.global_steps)
