"""Hooks for veRL's V1 trainers (`sync`, `colocate_async`, `separate_async`), whose batches live in TransferQueue."""

import functools
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.workers.utils.padding import response_to_nested

from tim_adapters.verl.agent.trace import read_trace
from tim_adapters.verl.fields import ROW_FIELD, TRACE_FIELD, WEIGHTS_FIELD
from tim_adapters.verl.trainer.driver import Driver, require_log_probs
from tim_adapters.verl.trainer.exact import ExactRun
from tim_plugin.data.batch import fill_unusable
from tim_plugin.data.rollouts import Rollouts


class Hooks(PPOTrainer):
    tim: Driver
    tim_exact: ExactRun | None = None

    def fit(self, agent_loop_manager: Any) -> Any:
        with self.tim.attached(self, agent_loop_manager):
            self.tim.check_servers(self.tokenizer)
            if self.tim_exact:
                self.tim_exact.attach(self)
                self.tim_exact.self_test()
            return super().fit(agent_loop_manager)

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, float]) -> Any:
        batch = super().step(metrics, timing_raw)
        metrics.update(self.tim.end_step())  # after veRL's averaging over a step's updates, since ours add up
        if self.tim_exact:
            self.tim_exact.end_step(metrics, self.global_steps)
        return batch

    def _compute_old_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        if self.tim_exact:
            # With several updates to a sync, the weights have moved on by the second.
            current = self.parameter_sync_step == 1 and _sampled_by(batch, self.global_steps - 1)
            if self.tim_exact.skips_recompute(current):
                data = _get(batch, "rollout_log_probs")
                require_log_probs(data)
                _put(batch, old_log_probs=data["rollout_log_probs"])
                return batch
        return super()._compute_old_log_prob(batch, metrics)

    def _compute_ref_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._compute_ref_log_prob(batch, metrics)
        if self.tim.settings.bypass and self.config.algorithm.use_kl_in_reward:
            # The penalty is on old - ref, and old is now the rollout's, which may hold NaN or a floor.
            data = _get(batch, "old_log_probs", "ref_log_prob")
            old = data["old_log_probs"]
            values = fill_unusable(old.values(), data["ref_log_prob"].values())
            _put(batch, old_log_probs=torch.nested.nested_tensor_from_jagged(values, old.offsets()))
        return batch

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._compute_advantage(batch, metrics)
        with self.tim.timed():
            # loss_mask is the response mask from before any rejection by veRL.
            tensors = ("loss_mask", "rollout_log_probs", "old_log_probs", "advantages")
            data = _get(batch, *tensors, "input_ids", "extra_fields")
            require_log_probs(data)
            mask, rollout, old, advantages = (data[name].to_padded_tensor(0) for name in tensors)
            lengths = data["input_ids"].offsets().diff()
            token_ids = data["input_ids"].values().split(lengths.tolist())
            traces = [fields.get(TRACE_FIELD) for fields in data["extra_fields"]]
            rollouts = Rollouts(
                ids=list(batch.keys),
                token_ids=token_ids,
                prompt_lengths=(lengths - data["loss_mask"].offsets().diff()).tolist(),
                mask=mask,
                rollout_log_probs=rollout,
                old_log_probs=None if self.tim.settings.bypass else old,
                advantages=advantages,
                audits=list(map(read_trace, traces, token_ids)),
                trainer_version=self.global_steps - 1,
                load_routes=functools.partial(_routes, batch, self.tim.layout.dtype) if self.tim.layout else None,
            )
            weights = self.tim.before_update(rollouts, self.global_steps)
            fields = {WEIGHTS_FIELD: response_to_nested(weights, data["loss_mask"])}
            if self.tim.settings.bypass:
                fields[ROW_FIELD] = torch.arange(len(batch))
            return _put(batch, **fields)

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._update_actor(batch, metrics)
        self.tim.after_update()
        return batch


def _get(batch: Any, *fields: str) -> Any:
    return tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=list(fields))


def _sampled_by(batch: Any, version: int) -> bool:
    """Whether every token is known to come from this version of the weights."""
    data = _get(batch, "input_ids", "extra_fields")
    rows = zip(data["extra_fields"], data["input_ids"].unbind(), batch.tags, strict=True)
    audits = [read_trace(fields.get(TRACE_FIELD), ids) for fields, ids, tag in rows if not tag.get("is_padding")]
    return all(audit and {part[2] for part in audit.versions} == {version} for audit in audits)


def _routes(batch: Any, dtype: torch.dtype, rows: list[int]) -> list[torch.Tensor]:
    keys = [batch.keys[row] for row in rows]
    data = tq.kv_batch_get(keys=keys, partition_id=batch.partition_id, select_fields=["routed_experts"])
    return [routes.to(dtype) for routes in data["routed_experts"].unbind()]


def _put(batch: Any, **fields: torch.Tensor) -> Any:
    return tq.kv_batch_put(
        keys=batch.keys, partition_id=batch.partition_id, fields=TensorDict(fields, batch_size=len(batch))
    )
