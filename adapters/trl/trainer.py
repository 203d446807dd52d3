"""Corrections, metrics and captures around TRL's own generation and loss."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext

import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor

from tim_adapters.trl import head, rollouts, settings
from tim_plugin import TimConfig, TimError, __version__
from tim_plugin.config.recipes import Recipe, load_recipes
from tim_plugin.data.batch import clean
from tim_plugin.data.calls import EngineCall
from tim_plugin.data.rollouts import padded
from tim_plugin.data.run_info import RunInfo
from tim_plugin.log import logger
from tim_plugin.run import Run
from tim_plugin.step.apply import MeanOver
from tim_plugin.step.policy import PolicyStage

_WEIGHTS = "tim_weights"
_ROW = "tim_row"
_RECORDED = {"reward": "reward", "entropy": "entropy", "length": "completions/mean_length", "grad_norm": "grad_norm"}
_SEQUENCE_MEAN_LOSSES = ("grpo", "sapo", "luspo")


class GRPOTrainer(trl.GRPOTrainer):
    """`tim` is a recipe's name, a YAML file, a dict of settings, or a list of those. Without it, this is TRL's own."""

    vllm_importance_sampling_correction: bool

    def __init__(self, *args: object, tim: Recipe | Sequence[Recipe] | None = None, **kwargs: object) -> None:
        self._run: Run | None = None
        if tim is None:
            super().__init__(*args, **kwargs)
            return
        config = load_recipes(tim)
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        settings.check(config, given.get("args"), given.get("rollout_func") is not None)
        in_vllm = config.fp32_lm_head and getattr(given.get("args"), "use_vllm", False)
        with head.fp32_head_in_vllm() if in_vllm else nullcontext():
            super().__init__(*args, **kwargs)
        for model in filter(None, (self.model, self.ref_model)) if config.fp32_lm_head else ():
            head.use_fp32_head(self.accelerator.unwrap_model(model))

        notes = [f"{name}({options})" for name, options in config.corrections.items()] or ["no correction"]
        if config.fp32_lm_head:
            notes.append(f"float32 head in the trainer{' and vLLM' if in_vllm else '; rollout_func needs its own'}")
        if (
            self.use_vllm
            and self.vllm_importance_sampling_correction
            and ("tis" in config.corrections or config.bypass)
        ):
            self.vllm_importance_sampling_correction = False
            notes.append("TRL's vllm_importance_sampling_correction is off, so as not to correct twice")
        if self.rollout_func and config.token_passthrough:
            config = config.model_copy(update={"token_passthrough": False})
            notes.append("no token check, since a rollout_func's engine calls cannot be seen")
        if self.accelerator.is_main_process:
            logger.info("tim-plugin %s is on: %s", __version__, "; ".join(notes))
            self._warn_of_bias(config)

        # TRL scores the old policy with the very weights that it has just sampled with, so no lag is by design.
        info = RunInfo(self.temperature, self.top_p, self.top_k, max_lag=0, fp32_lm_head=config.fp32_lm_head)
        mean_over: MeanOver = "sequences" if self.loss_type in _SEQUENCE_MEAN_LOSSES else "tokens"
        self._run = Run(config, info, mean_over, self.args.output_dir, self.accelerator.is_main_process)
        self._stage = PolicyStage(config, (1 - self.epsilon_low, 1 + self.epsilon_high))
        self._calls: list[EngineCall] = []
        self._first_log_probs: dict[int, Tensor] = {}
        self._generated_at: int | None = None
        # TRL's only factor on the token loss that may depend on the policy is this mask, so it carries the weights.
        self._their_threshold: float | None = self.off_policy_mask_threshold
        self.off_policy_mask_threshold: float | None = self._their_threshold or 0.0

    def _warn_of_bias(self, config: TimConfig) -> None:
        """TRL removes the bias of top-p and top-k by itself, where vLLM returns the tokens that it kept."""
        truncates = self.top_p < 1 or (self.top_k or 0) > 0
        has_sets = self.use_vllm and self.vllm_generation.return_sampling_mask and not self.rollout_func
        is_accepted = "sampling_replay" in config.model_fields_set
        if truncates and (config.corrections or config.bypass) and not has_sets and not is_accepted:
            logger.warning(
                "top-p or top-k biases the ratio old / rollout, and the recipe's correction will act on that bias. "
                "TRL removes it on vLLM 0.28 or later, if vllm_importance_sampling_correction is left on. A "
                "rollout_func has to return log-probs from before the truncation. `sampling_replay: false` ends this "
                "warning."
            )

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: object, **kwargs: object) -> object:
        output = super()._generate_single_turn(prompt_ids, *args, **kwargs)
        if self._run and self.model.training and not self.rollout_func:
            pairs = zip(prompt_ids, output[0], strict=True)  # vLLM holds the weights of the step it last loaded
            self._calls += [EngineCall(list(prompt), list(ids), self._last_loaded_step) for prompt, ids in pairs]
        return output

    def _generate_and_score_completions(self, inputs: object) -> dict[str, Tensor]:
        batch = super()._generate_and_score_completions(inputs)
        if not self._run or not self.model.training:
            return batch
        if "sampling_per_token_logps" not in batch:
            raise TimError("the rollout returned no log-probs. A rollout_func has to give them as `logprobs`")
        bypass = self._run.config.bypass
        self._generated_at = self.state.global_step
        if bypass:
            batch["old_per_token_logps"] = clean(batch["sampling_per_token_logps"])[0]
        elif "old_per_token_logps" not in batch:  # TRL skips this pass when the policy will not have changed
            batch["old_per_token_logps"] = self._old_log_probs(batch)
        own = rollouts.local_rows(batch, self._calls)
        self._calls = []
        # Every rank judges the whole batch, so that the result does not depend on their number.
        whole = rollouts.join(gather_object(own), self.state.global_step, bypass)
        weights = self._run.before_update(whole, self.state.global_step + 1)
        ids = batch["completion_ids"]
        self._stage.baselines = self._run.baselines
        rows = torch.arange(len(own)) + len(own) * self.accelerator.process_index
        return batch | {_WEIGHTS: padded([weights[row] for row in rows], ids.shape[1]).to(ids.device), _ROW: rows}

    @torch.no_grad()
    def _old_log_probs(self, batch: dict[str, Tensor]) -> Tensor:
        score = self._get_per_token_logps_and_entropies
        further = {name: batch[name] for name in inspect.signature(score).parameters if name in batch}
        ids, mask = (torch.cat([batch[f"prompt_{kind}"], batch[f"completion_{kind}"]], 1) for kind in ("ids", "mask"))
        width = batch["completion_ids"].shape[1]
        return score(self.model, ids, mask, width, self.args.per_device_train_batch_size, **further)[0]

    def _compute_loss(self, model: object, inputs: dict[str, Tensor]) -> Tensor:
        self._inputs = inputs
        return super()._compute_loss(model, inputs)

    def get_off_policy_mask(
        self, *, advantages: Tensor, per_token_logps: Tensor, mask: Tensor, **rest: object
    ) -> Tensor:
        theirs = mask.new_ones(())
        inputs = self._inputs
        if not self._run or self._their_threshold is not None:
            theirs = super().get_off_policy_mask(advantages, per_token_logps, mask=mask, **rest)
        if not self._run or _WEIGHTS not in inputs:
            return theirs
        if self._run.config.bypass and self.state.global_step == self._generated_at:
            self._first_log_probs.update(zip(inputs[_ROW].tolist(), per_token_logps.detach().cpu(), strict=True))
        _, weights = self._stage(
            inputs[_WEIGHTS][:, : mask.shape[1]],
            rollout_log_probs=inputs["sampling_per_token_logps"],
            old_log_probs=inputs["old_per_token_logps"],
            mask=mask,
            advantages=advantages.expand(mask.shape),
            log_probs=per_token_logps,
        )
        return weights * theirs if self._run.config.rewrites_loss else theirs

    def training_step(self, *args: object, **kwargs: object) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self._run and self._step % (self.args.steps_per_generation * self.num_iterations) == 0:
            reports = gather_object([(self._stage.drain(), self._first_log_probs)])
            self._first_log_probs = {}
            first = {row: values for _, log_probs in reports for row, values in log_probs.items()}
            self._run.after_update([sums for sums, _ in reports], first)
            for name, value in self._run.end_step().items():
                self._metrics["train"][name].append(value)
        return loss

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        """TRL adds its own metrics to `logs` on their way to the history."""
        super().log(logs, *args, **kwargs)
        if self._run and self.state.log_history:
            self._run.record_metrics(self.state.global_step, self.state.log_history[-1], _RECORDED)

    def train(self, *args: object, **kwargs: object) -> object:
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._run:
                self._run.close()
