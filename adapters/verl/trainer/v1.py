"""Hooks for veRL's V1 trainers (`sync`, `colocate_async`, `separate_async`), whose batches live in TransferQueue."""

import functools
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from transfer_queue import KVBatchMeta

from tim_adapters.patch import Original, patch
from tim_adapters.verl.agent.trace import read_trace
from tim_adapters.verl.compat import V1_TRAINER
from tim_adapters.verl.fields import ROW_FIELD, TRACE_FIELD, WEIGHTS_FIELD
from tim_adapters.verl.trainer.driver import Driver, require_log_probs
from tim_plugin.data.batch import fill_unusable
from tim_plugin.data.passthrough import Audit
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.data.routes import RouteLayout

Metrics = dict[str, float]


class Hooks:
    def __init__(self, trainer: Any, driver: Driver) -> None:
        self._trainer, self._driver = trainer, driver

    @patch(f"{V1_TRAINER}.fit", expects=("agent_loop_manager",))
    def _fit(self, original: Original, agent_loop_manager: object) -> object:
        """Every recipe: sets up the workers, and checks the servers."""
        with self._driver.attached(self._trainer, agent_loop_manager):
            self._driver.check_servers(self._trainer.tokenizer)
            return original(agent_loop_manager)

    @patch(f"{V1_TRAINER}.step", expects=("metrics", "timing_raw"))
    def _step(self, original: Original, metrics: Metrics, timing_raw: Metrics) -> KVBatchMeta:
        """Every recipe: adds the metrics, after veRL has averaged its own over a step's updates."""
        batch = original(metrics, timing_raw)
        metrics.update(self._driver.end_step(self._trainer.global_steps))
        return batch

    @patch(f"{V1_TRAINER}._compute_old_log_prob", expects=("batch", "metrics"))
    def _old_log_probs(self, original: Original, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """`exact`: skips the recompute of a batch that the current weights sampled."""
        driver, trainer = self._driver, self._trainer
        if driver.exact:
            # With several updates to a sync, the weights have moved on by the second.
            current = trainer.parameter_sync_step == 1 and _sampled_by(batch, trainer.global_steps - 1)
            driver.bypass = driver.exact.skips_recompute(current)
            if driver.bypass:
                data = _get(batch, "rollout_log_probs")
                require_log_probs(data)
                _put(batch, old_log_probs=data["rollout_log_probs"])
                return batch
        return original(batch, metrics)

    @patch(f"{V1_TRAINER}._compute_ref_log_prob", expects=("batch", "metrics"))
    def _ref_log_probs(self, original: Original, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """`bypass`: keeps the rollout's unusable log-probs out of a KL penalty in the reward."""
        batch = original(batch, metrics)
        if self._driver.bypass and self._trainer.config.algorithm.use_kl_in_reward:
            data = _get(batch, "old_log_probs", "ref_log_prob")
            old = data["old_log_probs"]
            values = fill_unusable(old.values(), data["ref_log_prob"].values())
            _put(batch, old_log_probs=torch.nested.nested_tensor_from_jagged(values, old.offsets()))
        return batch

    @patch(f"{V1_TRAINER}._compute_advantage", expects=("batch", "metrics"))
    def _weigh(self, original: Original, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """Every recipe: checks and weighs the batch."""
        batch, driver, step = original(batch, metrics), self._driver, self._trainer.global_steps
        with driver.timed():
            rollouts = read_batch(batch, step - 1, driver.bypass, driver.layout)
            return write_weights(batch, driver.before_update(rollouts, step), driver.bypass)

    @patch(f"{V1_TRAINER}._update_actor", expects=("batch", "metrics"))
    def _update_actor(self, original: Original, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """Every recipe: collects what the training workers saw."""
        batch = original(batch, metrics)
        self._driver.after_update()
        return batch


def read_batch(batch: KVBatchMeta, version: int, bypass: bool, layout: RouteLayout | None) -> Rollouts:
    """Its rows as they are packed in the queue. Routes stay there until they are asked for."""
    # loss_mask is the response mask from before any rejection by veRL.
    tensors = ("loss_mask", "rollout_log_probs", "old_log_probs", "advantages")
    data = _get(batch, *tensors, "input_ids", "extra_fields")
    require_log_probs(data)
    mask, rollout, old, advantages = (_rows(data[name]) for name in tensors)
    token_ids, audits = _read_traces(data)
    return Rollouts(
        ids=list(batch.keys),
        token_ids=token_ids,
        prompt_lengths=(data["input_ids"].offsets().diff() - data["loss_mask"].offsets().diff()).tolist(),
        mask=mask,
        rollout_log_probs=rollout,
        old_log_probs=None if bypass else old,
        advantages=advantages,
        audits=audits,
        trainer_version=version,
        load_routes=functools.partial(_routes, batch, layout.dtype) if layout else None,
        route_bytes=layout.token_bytes if layout else 0,
    )


def write_weights(batch: KVBatchMeta, weights: list[torch.Tensor], bypass: bool) -> KVBatchMeta:
    fields = {WEIGHTS_FIELD: torch.nested.as_nested_tensor(weights, layout=torch.jagged)}
    if bypass:
        fields[ROW_FIELD] = torch.arange(len(batch))
    return _put(batch, **fields)


def _get(batch: KVBatchMeta, *fields: str) -> TensorDict:
    return tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=list(fields))


def _rows(nested: Any) -> list[torch.Tensor]:
    return nested.values().split(nested.offsets().diff().tolist())


def _read_traces(data: TensorDict) -> tuple[list[torch.Tensor], list[Audit | None]]:
    """Each row's ids, and their audit."""
    token_ids = _rows(data["input_ids"])
    traces = (fields.get(TRACE_FIELD) for fields in data["extra_fields"])
    return token_ids, list(map(read_trace, traces, token_ids))


def _sampled_by(batch: KVBatchMeta, version: int) -> bool:
    """Whether every token is known to come from this version of the weights."""
    _, audits = _read_traces(_get(batch, "input_ids", "extra_fields"))
    real = (audit for audit, tag in zip(audits, batch.tags, strict=True) if not tag.get("is_padding"))
    return all(audit and {part[2] for part in audit.versions} == {version} for audit in real)


def _routes(batch: KVBatchMeta, dtype: torch.dtype, rows: list[int]) -> list[torch.Tensor]:
    keys = [batch.keys[row] for row in rows]
    data = tq.kv_batch_get(keys=keys, partition_id=batch.partition_id, select_fields=["routed_experts"])
    return [routes.to(dtype) for routes in data["routed_experts"].unbind()]


def _put(batch: KVBatchMeta, **fields: torch.Tensor) -> KVBatchMeta:
    return tq.kv_batch_put(
        keys=batch.keys, partition_id=batch.partition_id, fields=TensorDict(fields, batch_size=len(batch))
    )
