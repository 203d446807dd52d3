"""Hooks for veRL's V1 trainers (`sync`, `colocate_async`, `separate_async`), whose batches live in TransferQueue."""

import copy
import functools
import uuid
from collections.abc import Sequence
from typing import Any

import torch
from transfer_queue import KVBatchMeta

from tim_adapters.patch import Original, patch
from tim_adapters.verl import workers
from tim_adapters.verl.actor.replicas import connect_replicas
from tim_adapters.verl.actor.shards import Shard
from tim_adapters.verl.compat import V1_TRAINER
from tim_adapters.verl.fields import ROUTES_FIELD, ROW_FIELD, SETS_FIELD, WEIGHTS_FIELD
from tim_adapters.verl.sampled import Sampled
from tim_adapters.verl.trainer.driver import Driver, require_log_probs
from tim_adapters.verl.trainer.queue import BatchReader, get, put
from tim_adapters.verl.trainer.shards import RankWeighing, combined
from tim_plugin.data.batch import fill_unusable
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.data.routes import RouteLayout
from tim_plugin.data.set_codec import decode_sizes

Metrics = dict[str, float]


class Hooks:
    def __init__(self, trainer: Any, driver: Driver) -> None:
        self._trainer = trainer
        self._driver = driver
        self._reader = BatchReader()
        self._ranks = RankWeighing(driver.failures)

    @patch(f"{V1_TRAINER}.fit", expects=("agent_loop_manager",))
    def _fit(self, original: Original, agent_loop_manager: object) -> object:
        """Every recipe: sets up the workers, and checks the servers."""
        with self._driver.attached(self._trainer, agent_loop_manager):
            self._set_up_ranks()
            self._driver.check_servers(self._trainer.tokenizer)
            return original(agent_loop_manager)

    def _set_up_ranks(self) -> None:
        actors = self._trainer.actor_rollout_wg.workers
        self._ranks.install(actors, self._driver.tim)
        if self._driver.layout:
            with self._driver.failures.contained("some training ranks fetch their own routes, which is slower"):
                workers.call_each(actors, connect_replicas, f"tim/{uuid.uuid4()}")

    @patch(f"{V1_TRAINER}.step", expects=("metrics", "timing_raw"))
    def _step(self, original: Original, metrics: Metrics, timing_raw: Metrics) -> KVBatchMeta:
        """Every recipe: adds the metrics, after veRL has averaged its own over a step's updates."""
        batch = original(metrics, timing_raw)
        metrics.update(self._driver.end_step(self._trainer.global_steps))
        return batch

    @patch(f"{V1_TRAINER}._compute_old_log_prob", expects=("batch", "metrics"))
    def _old_log_probs(self, original: Original, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """Every recipe: has the recompute weigh the batch. `exact`: skips it if the current weights sampled."""
        driver = self._driver
        trainer = self._trainer
        self._reader.start(batch)
        if driver.exact:
            # With several updates to a sync, the weights have moved on by the second.
            current = trainer.parameter_sync_step == 1 and _sampled_by(
                batch, self._reader.sampled(), trainer.global_steps - 1
            )
            driver.bypass = driver.exact.skips_recompute(current)
            if driver.bypass:
                columns = self._reader.sampled().columns
                require_log_probs(columns)
                put(batch, old_log_probs=columns["rollout_log_probs"])
                return batch
        with self._ranks.requested(batch, driver.tim, trainer.global_steps - 1):
            batch = original(batch, metrics)
        return _selecting_weights(batch, False)  # the reference policy has no use for them

    @patch(f"{V1_TRAINER}._compute_ref_log_prob", expects=("batch", "metrics"))
    def _ref_log_probs(self, original: Original, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """`bypass`: keeps the rollout's unusable log-probs out of a KL penalty in the reward."""
        batch = original(batch, metrics)
        if self._driver.bypass and self._driver.rewrites_loss and self._trainer.config.algorithm.use_kl_in_reward:
            data = get(batch, "old_log_probs", "ref_log_prob")
            old = data["old_log_probs"]
            values = fill_unusable(old.values(), data["ref_log_prob"].values())
            put(batch, old_log_probs=torch.nested.nested_tensor_from_jagged(values, old.offsets()))
        return batch

    @patch(f"{V1_TRAINER}._compute_advantage", expects=("batch", "metrics"))
    def _weigh(self, original: Original, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """Every recipe: checks and weighs the batch."""
        # If the check fails, any weights that the ranks have stored stay out of the update.
        batch = _selecting_weights(original(batch, metrics), False)
        driver = self._driver
        step = self._trainer.global_steps

        def read() -> Rollouts:
            shards = self._ranks.collect()
            driver.add_seconds(max((shard.seconds for shard in shards), default=0.0))
            rollouts = read_batch(batch, self._reader, step - 1, driver.bypass, driver.layout, shards)
            if driver.replays_sets:
                rollouts.load_kept_sizes = functools.partial(_kept_sizes, batch)
            return rollouts

        def write(weights: list[torch.Tensor] | None) -> None:
            nonlocal batch
            batch = _selecting_weights(write_weights(batch, weights, driver.bypass), driver.tim.weighs_loss)

        driver.weigh(read, write, step)
        return batch

    @patch(f"{V1_TRAINER}._save_checkpoint", expects=())
    def _save_checkpoint(self, original: Original) -> object:
        """`guard`: records whether the checkpoint was trained only on sound batches."""
        result = original()
        self._driver.note_checkpoint(self._trainer)
        return result

    @patch(f"{V1_TRAINER}._update_actor", expects=("batch", "metrics"))
    def _update_actor(self, original: Original, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """Every recipe: collects what the training workers saw."""
        batch.extra_info.update(self._driver.update_settings())
        batch = original(batch, metrics)
        self._driver.after_update()
        return batch


def read_batch(
    batch: KVBatchMeta,
    reader: BatchReader,
    version: int,
    bypass: bool,
    layout: RouteLayout | None,
    shards: Sequence[Shard] = (),
) -> Rollouts:
    """Returns its rows as they are packed in the queue, with what the ranks have found in their `shards`.

    Advantages and routes stay there until a capture asks for some.
    """
    sampled = reader.finish(batch, with_old=not bypass)
    require_log_probs(sampled.columns)
    rollouts = sampled.rollouts(list(batch.keys), version)
    rollouts.advantages = functools.partial(_some_rows, batch, "advantages", torch.float32)
    if bypass:
        rollouts.old_log_probs = None
    else:
        rollouts.measured = combined(shards, sampled)
    if layout:
        rollouts.load_routes = functools.partial(_some_rows, batch, ROUTES_FIELD, layout.dtype)
        rollouts.route_bytes = layout.token_bytes
    return rollouts


def _selecting_weights(batch: KVBatchMeta, is_selected: bool) -> KVBatchMeta:
    """Returns the batch with the weights among the fields that workers fetch, or without them."""
    if batch.fields is None:  # all that the queue has
        return batch
    selected = copy.copy(batch)
    selected.fields = [name for name in batch.fields if name != WEIGHTS_FIELD]
    if is_selected:
        selected.fields.append(WEIGHTS_FIELD)
    return selected


def write_weights(batch: KVBatchMeta, weights: list[torch.Tensor] | None, bypass: bool) -> KVBatchMeta:
    fields = {}
    if weights is not None:
        fields[WEIGHTS_FIELD] = torch.nested.as_nested_tensor(weights, layout=torch.jagged)
    if bypass:
        fields[ROW_FIELD] = torch.arange(len(batch))
    return put(batch, **fields) if fields else batch


def _sampled_by(batch: KVBatchMeta, sampled: Sampled, version: int) -> bool:
    """Returns whether every token is known to come from this version of the weights."""
    real = (audit for audit, tag in zip(sampled.audits, batch.tags, strict=True) if not tag.get("is_padding"))
    return all(audit and {part[2] for part in audit.versions} == {version} for audit in real)


def _some_rows(batch: KVBatchMeta, field: str, dtype: torch.dtype, rows: list[int]) -> list[torch.Tensor]:
    return [values.to(dtype) for values in get(batch, field, rows=rows)[field].unbind()]


def _kept_sizes(batch: KVBatchMeta, rows: list[int]) -> list[torch.Tensor | None]:
    return [decode_sizes(fields.get(SETS_FIELD)) for fields in get(batch, "extra_fields", rows=rows)["extra_fields"]]
