"""One run in one process: the plugin's engine and corrections, with veRL's advantages and loss."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask
from verl.workers.config import ActorConfig

from benchmarks.collapse import models, task
from benchmarks.collapse.grid import ARMS, OBJECTIVES, PUBLISHED, Arm, Run, Setting
from tim_plugin import Batch, TimConfig, Trajectory, correct, generate, make_exact, score, use_fp32_lm_head
from tim_plugin.align.quantized import match_quantization
from tim_plugin.config.recipes import load_recipes
from tim_plugin.corrections.score_centering import Centre, centered_losses, centre
from tim_plugin.engine.offline import teacher_force
from tim_plugin.engine.weights import WeightLoader

_CALIBRATION_PROMPTS, _TIS_BOUND = 1024, 2.0


def prompts_of(run: Run, setting: Setting, step: int) -> list[list[int]]:
    """The same for every arm."""
    return task.prompts(setting.batch // OBJECTIVES[run.objective].group, setting.longest, f"{run.seed}/{step}")


class Trainer:
    """A trainer that computes in `dtype`, with veRL's default optimizer and loss settings, and the arm's engine."""

    def __init__(
        self, run: Run, setting: Setting, start: Path | str, arm: Arm | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        self.run = run
        self.setting = setting
        self.arm = arm or ARMS[run.arm]
        self.objective = OBJECTIVES[run.objective]
        options = {"guard": "none", "corrections": PUBLISHED.get(run.arm, {})}
        self.config = load_recipes([*self.arm.recipe.split(","), options])
        self.model = models.load(start, dtype)
        self.engine = models.load(start, dtype if self.config.exact else torch.bfloat16)
        for side in (self.model, self.engine):
            if self.config.exact:
                make_exact(side)
            if self.config.fp32_lm_head:
                use_fp32_lm_head(side)
        self._loader = WeightLoader(self.engine, self.arm.quantization)
        if self.config.match_quantization and self._loader.scheme:
            match_quantization(self.model, self._loader.scheme)
        # Where the model is in float32, these share its memory.
        self._masters = [parameter.detach().float() for parameter in self.model.parameters()]
        self._optimizer = torch.optim.AdamW(self._masters, setting.learning_rate(run.objective), fused=True)
        self._actor = ActorConfig(strategy="fsdp2", rollout_n=self.objective.group, use_dynamic_bsz=True)

        rejection = self.config.corrections.get("sequence_rejection")
        self.threshold = self._calibrate("k3") if self.arm.stock else None
        if rejection:
            if self.arm.calibrated:
                rejection["threshold"] = self._calibrate(rejection["estimator"])
            self.threshold = rejection["threshold"]

    def train(self) -> dict[str, Any]:
        """`steps` holds each step's metrics, and `judged` the judge's score at the start and at each interval."""
        steps, judged = [], [self.judge()]
        for number in range(1, self.setting.steps + 1):
            steps.append(self.step(number))
            if number % self.setting.judge_every == 0:
                judged.append(self.judge())
        return {"threshold": self.threshold, "judged": judged, "steps": steps}

    def judge(self) -> float:
        return models.judge(self.model, self.setting)

    def sync(self) -> None:
        self._loader.load(self.model.state_dict().items())

    def sample(self, prompts: list[list[int]], seed: int) -> list[Trajectory]:
        self.sync()
        top = self.config.score_centering.top_k if self.config.score_centering else 0
        routes, length = self.config.routing_replay, self.setting.longest + 1
        return generate(self.engine, prompts, length, seed=seed, routing_replay=routes, top_log_probs=top)

    def prompts(self, number: int) -> list[list[int]]:
        return prompts_of(self.run, self.setting, number)

    def reward(self, prompt: list[int], sampled: Trajectory) -> float:
        return task.reward(prompt, sampled.token_ids)

    def step(self, number: int) -> dict[str, float]:
        """Sample a batch and train on it. Returns the step's metrics, under veRL's names."""
        prompts = [each for each in self.prompts(number) for _ in range(self.objective.group)]
        sampled = self.sample(prompts, self.run.seed * 10**6 + number)
        rewards = torch.tensor([self.reward(prompt, each) for prompt, each in zip(prompts, sampled, strict=True)])
        mask, rollout = _columns(sampled)
        size = len(sampled) // self.objective.mini_batches
        parts = [slice(start, start + size) for start in range(0, len(sampled), size)]

        # Before the first update θ is old, so that mini-batch needs no pass of its own.
        first = self._forward(sampled[parts[0]], mask)
        with torch.no_grad():
            old = torch.cat([first[0], *(self._score(sampled[rows], mask) for rows in parts[1:])])
        result = correct(self._stage(needs_policy=False), rollout_log_probs=rollout, old_log_probs=old, mask=mask)
        weights, loss_mask, metrics = result.weights, mask, result.metrics
        if self.arm.stock:
            stock, loss_mask, _ = compute_rollout_correction_and_rejection_mask(
                old, rollout, mask, "token", _TIS_BOUND, False, "seq_mean_k3", self.threshold
            )
            weights = stock.batch["rollout_is_weights"]
        advantages = self._advantages(rewards, mask, loss_mask)

        updates = []
        for rows in parts:
            log_probs, found = first if rows == parts[0] else self._forward(sampled[rows], mask)
            during = correct(
                self._stage(needs_policy=True),
                rollout_log_probs=rollout[rows],
                old_log_probs=old[rows],
                mask=mask[rows],
                advantages=advantages[rows],
                log_probs=log_probs,
            )
            final = weights[rows] * during.weights * loss_mask[rows]
            self._actor.global_batch_info["batch_num_tokens"] = mask[rows].sum()
            if found is None:
                loss, _ = core_algos.compute_policy_loss_vanilla(
                    during.old_log_probs, log_probs, advantages[rows], loss_mask[rows], "token-mean", self._actor, final
                )
            else:
                batch = Batch(
                    rollout_log_probs=rollout[rows],
                    old_log_probs=old[rows],
                    mask=mask[rows],
                    advantages=advantages[rows],
                    log_probs=log_probs,
                )
                losses = centered_losses(batch, found, self.config.corrections.get("tis"))
                loss = (losses * final).sum() / mask[rows].sum()
            loss.backward()
            norm = self._update()
            updates.append(
                {name: value for name, value in during.metrics.items() if "ppo_" in name or "experimental" in name}
                | {
                    "actor/grad_norm": float(norm),
                    "tim/dropped_token_ratio": float(1 - final.sign().sum() / mask[rows].sum()),
                }
            )
        means = {name: fmean(update[name] for update in updates) for name in updates[0]}
        return metrics | means | {"critic/score/mean": float(rewards.mean())}

    @torch.no_grad()
    def _update(self) -> Tensor:
        """One step of the float32 master weights, as in mixed precision. Returns the gradient's norm."""
        for master, parameter in zip(self._masters, self.model.parameters(), strict=True):
            master.grad = None if parameter.grad is None else parameter.grad.float()
        norm = torch.nn.utils.clip_grad_norm_(self._masters, 1.0)
        self._optimizer.step()
        for master, parameter in zip(self._masters, self.model.parameters(), strict=True):
            parameter.copy_(master)
        self.model.zero_grad()
        return norm

    def _stage(self, needs_policy: bool) -> TimConfig:
        """As in veRL, corrections that need θ see a mini-batch, and the others the whole batch."""
        corrections = {method.name: options for method, options in self.config.active_corrections(needs_policy)}
        return self.config.model_copy(update={"corrections": corrections, "score_centering": None})

    def _forward(self, sampled: list[Trajectory], mask: Tensor) -> tuple[Tensor, Centre | None]:
        """θ, and under score centering its centre."""
        if not self.config.score_centering:
            return self._score(sampled, mask), None
        every = teacher_force(self.model, sampled).roll(1, 1).log_softmax(-1)
        columns = []
        for row, each in zip(every, sampled, strict=True):
            assert each.top_log_probs is not None
            ids, rollout = each.top_log_probs.dense()
            values = row[: len(each)].gather(1, torch.cat([torch.tensor(each.token_ids)[:, None], ids], 1))
            found = centre(values[:, 1:], rollout, self.config.corrections.get("tis"))
            columns.append(torch.stack([values[:, 0], *found], 1))
        padded = pad_sequence(columns, batch_first=True)
        log_probs, *rest = torch.nn.functional.pad(padded, (0, 0, 0, mask.shape[1] - padded.shape[1])).unbind(-1)
        return log_probs, Centre(*rest)

    def _score(self, sampled: list[Trajectory], mask: Tensor) -> Tensor:
        rows = pad_sequence(score(self.model, sampled), batch_first=True)
        return torch.nn.functional.pad(rows, (0, mask.shape[1] - rows.shape[1]))

    def _advantages(self, rewards: Tensor, mask: Tensor, loss_mask: Tensor) -> Tensor:
        last = (mask * torch.arange(mask.shape[1])).argmax(-1, keepdim=True)
        return core_algos.get_adv_estimator_fn(self.objective.estimator)(
            token_level_rewards=torch.zeros_like(mask).scatter_(1, last, rewards[:, None]),
            response_mask=loss_mask,
            index=np.arange(len(rewards)) // self.objective.group,
            config=AlgoConfig(),
        )[0]

    @torch.no_grad()
    def _calibrate(self, estimator: str) -> float:
        """The threshold on a sequence's mean estimator of r_corr that drops the setting's share at the start."""
        sampled = self.sample(task.prompts(_CALIBRATION_PROMPTS, self.setting.longest, "calibration"), self.run.seed)
        mask, rollout = _columns(sampled)
        d = self._score(sampled, mask) - rollout
        scores = (d if estimator == "k1" else d.expm1() - d).sum(-1).abs() / mask.sum(-1)
        return float(scores.quantile(1 - self.setting.rejected_share))


def _columns(sampled: list[Trajectory]) -> tuple[Tensor, Tensor]:
    """The mask and the rollout's log-probs."""
    mask = pad_sequence([torch.tensor(each.mask, dtype=torch.float32) for each in sampled], batch_first=True)
    return mask, pad_sequence([torch.tensor(each.rollout_log_probs) for each in sampled], batch_first=True)


def train(run: Run, setting: Setting, start: Path) -> dict[str, Any]:
    return Trainer(run, setting, start).train()
