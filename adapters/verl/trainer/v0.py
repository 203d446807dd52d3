"""Hooks for veRL's older trainer (`trainer.use_v1=false`), whose batches are padded and held by the driver."""

import copy
from typing import Any

import torch
from omegaconf import OmegaConf
from tensordict import TensorDict
from verl import DataProto

from tim_adapters.patch import Original, patch
from tim_adapters.verl.compat import UNPAD_BATCH, V0_TRAINER
from tim_adapters.verl.fields import ROW_FIELD, SETS_FIELD, TRACE_FIELD, WEIGHTS_FIELD
from tim_adapters.verl.sampled import read_trace
from tim_adapters.verl.trainer.driver import Driver, require_log_probs
from tim_plugin.data.batch import fill_unusable
from tim_plugin.data.rollouts import Rollouts, padded
from tim_plugin.data.routes import RouteLayout, signed
from tim_plugin.data.set_codec import decode_sizes

_SAMPLED_FIELD = "tim_sampled"


class Hooks:
    def __init__(self, trainer: Any, driver: Driver) -> None:
        self._trainer = trainer
        self._driver = driver
        self._configs: dict[bool, object] = {}
        if driver.layout:
            _keep_routes_signed.install(driver.layout)

    def _step(self) -> int:
        return self._trainer.global_steps

    def _version(self) -> int:
        """Returns what the engines call the weights that give the old log-probs."""
        return self._step() - 1

    def _weigh(self, batch: DataProto) -> None:
        def write(weights: list[torch.Tensor] | None) -> None:
            if weights is not None:
                batch.batch[WEIGHTS_FIELD] = padded(weights, batch.batch["responses"].shape[1])
            if self._driver.bypass:
                batch.batch[ROW_FIELD] = torch.arange(len(batch))

        self._driver.weigh(lambda: _read(self._driver, batch, self._version()), write, self._step())

    def _end_update(self, output: DataProto) -> None:
        output.meta_info["metrics"].update(self._driver.end_step(self._step()))

    @patch(f"{V0_TRAINER}.fit", expects=())
    def _fit(self, original: Original) -> object:
        """Every recipe: sets up the workers."""
        trainer = self._trainer
        if self._driver.exact:
            # This trainer reads whether to recompute from its config, inline. So it is handed one of two.
            skipping = copy.deepcopy(trainer.config)
            OmegaConf.update(skipping, "algorithm.rollout_correction.bypass_mode", True, force_add=True)
            self._configs = {False: trainer.config, True: skipping}
        with self._driver.attached(trainer, trainer.async_rollout_manager):
            return original()

    @patch(f"{V0_TRAINER}._get_gen_batch", expects=("batch",))
    def _before_rollout(self, original: Original, batch: DataProto) -> DataProto:
        """Every recipe: checks the servers, which are asleep when `fit` starts. `exact`: skips the recompute."""
        driver = self._driver
        driver.check_servers(self._trainer.tokenizer)
        if driver.exact:
            driver.bypass = driver.exact.skips_recompute(current=True)  # this trainer syncs before every rollout
            self._trainer.config = self._configs[driver.bypass]
        return original(batch)

    @patch(f"{V0_TRAINER}._compute_old_log_prob", expects=("batch",))
    def _old_log_probs(self, original: Original, batch: DataProto) -> object:
        """Every recipe: keeps the response mask, which veRL's own rejection replaces."""
        batch.batch[_SAMPLED_FIELD] = batch.batch["response_mask"]
        return original(batch)

    @patch(f"{V0_TRAINER}._compute_ref_log_prob", expects=("batch",))
    def _ref_log_probs(self, original: Original, batch: DataProto) -> DataProto:
        """`bypass`: keeps the rollout's unusable log-probs out of a KL penalty in the reward."""
        output = original(batch)
        if self._driver.bypass and self._driver.rewrites_loss:
            batch.batch["old_log_probs"] = fill_unusable(batch.batch["old_log_probs"], output.batch["ref_log_prob"])
        return output

    @patch(f"{V0_TRAINER}._update_critic", expects=("batch",))
    def _update_critic(self, original: Original, batch: DataProto) -> DataProto:
        """Every recipe: measures the steps of a critic's warm-up, which update no actor."""
        output = original(batch)
        if self._trainer.config.trainer.critic_warmup > self._trainer.global_steps:
            self._weigh(batch)
            self._end_update(output)
        return output

    @patch(f"{V0_TRAINER}._save_checkpoint", expects=())
    def _save_checkpoint(self, original: Original) -> object:
        """`guard`: records whether the checkpoint was trained only on sound batches."""
        result = original()
        self._driver.note_checkpoint(self._trainer)
        return result

    @patch(f"{V0_TRAINER}._update_actor", expects=("batch",))
    def _update_actor(self, original: Original, batch: DataProto) -> DataProto:
        """Every recipe: checks and weighs the batch, and adds the metrics."""
        self._weigh(batch)
        batch.meta_info.update(self._driver.update_settings())
        output = original(batch)
        self._driver.after_update()
        self._end_update(output)
        return output


@patch(UNPAD_BATCH, expects=("data",))
def _keep_routes_signed(layout: RouteLayout, original: Original, data: TensorDict) -> TensorDict:
    """`routing_replay`: restores "no route", which veRL before 0.9.1 turns into expert 255."""
    data = original(data)
    routes = data.get("routed_experts", None)
    if routes is not None and routes.dtype == torch.uint8 != layout.dtype:
        values = signed(routes.values(), layout).to(layout.dtype)
        data["routed_experts"] = torch.nested.nested_tensor_from_jagged(values, routes.offsets())
    return data


def _read(driver: Driver, batch: DataProto, version: int) -> Rollouts:
    data = batch.batch
    require_log_probs(data)
    # Prompts are padded on the left, and responses on the right. Rows are views, so padding is never copied.
    attended = data["attention_mask"]
    start = data["prompts"].shape[1]
    width = data["responses"].shape[1]
    prompts = attended[:, :start].sum(-1).tolist()
    lengths = attended[:, start:].sum(-1).tolist()
    spans = [slice(start - prompt, start + length) for prompt, length in zip(prompts, lengths, strict=True)]
    token_ids = [ids[span] for ids, span in zip(data["input_ids"], spans, strict=True)]
    traces = batch.non_tensor_batch.get(TRACE_FIELD, [None] * len(batch))
    audits = list(map(read_trace, traces, token_ids))
    layout = driver.layout
    for audit, ids in zip(audits, token_ids, strict=True):
        if audit and not audit.versions and driver.is_synchronous:  # DAPO's syncs name no version
            audit.versions.append((0, len(ids), version))

    inputs = batch.non_tensor_batch.get("multi_modal_inputs", [None] * len(batch))
    audits = [audit if own else audit and audit.without_pixels() for audit, own in zip(audits, inputs, strict=True)]

    def load_routes(rows: list[int]) -> list[torch.Tensor]:
        assert layout
        return [data["routed_experts"][row, spans[row]].to(layout.dtype) for row in rows]

    def load_kept_sizes(rows: list[int]) -> list[torch.Tensor | None]:
        texts = batch.non_tensor_batch.get(SETS_FIELD, [None] * len(batch))
        return [decode_sizes(texts[row]) for row in rows]

    def responses(column: torch.Tensor) -> list[torch.Tensor]:
        return [values[:length] for values, length in zip(column, lengths, strict=True)]

    return Rollouts(
        ids=[f"{uid}_{row}" for row, uid in enumerate(batch.non_tensor_batch["uid"])],
        token_ids=token_ids,
        prompt_lengths=prompts,
        mask=responses(data.pop(_SAMPLED_FIELD, data["response_mask"])),
        rollout_log_probs=responses(data["rollout_log_probs"]),
        old_log_probs=None if driver.bypass else responses(data["old_log_probs"]),
        advantages=responses(data["advantages"]),
        audits=audits,
        trainer_version=version,
        load_routes=load_routes if layout else None,
        route_bytes=layout.token_bytes if layout else 0,
        width=width,
        load_kept_sizes=load_kept_sizes if driver.replays_sets else None,
    )
