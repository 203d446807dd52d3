"""Measures a model's mismatch before training, and what each fix removes."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

import torch
from tabulate import tabulate
from torch import Tensor

from tim_plugin.align.head import use_fp32_lm_head
from tim_plugin.align.head_check import log_probs_are_float32
from tim_plugin.data.accumulator import MetricAccumulator
from tim_plugin.data.batch import Batch
from tim_plugin.data.capture import capture_record
from tim_plugin.data.routes import RouteLayout
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.doctor.advice import advise
from tim_plugin.engine.offline import complete, replay_of, score_logits, teacher_force
from tim_plugin.engine.sampler import Sampling
from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.engine.selftest import self_test
from tim_plugin.errors import TimError
from tim_plugin.exact.model import kernels_of, make_exact
from tim_plugin.hf.routers import route_layout
from tim_plugin.hf.types import Model
from tim_plugin.log import progress
from tim_plugin.remote.sampling import RemoteSampler
from tim_plugin.step.metrics import report, tally_mismatch

Loader = Callable[[torch.dtype], Model]
_SCORING_BATCH = 8


@dataclass
class Rollout:
    """Trajectories, and the token that the engine thought likeliest at each sampled position."""

    trajectories: list[Trajectory]
    argmax_ids: list[list[int]]
    sampling: Sampling


@dataclass
class Measurement:
    """One rollout against one rescoring. `rerouted` is the share of sites that replay changed."""

    tokens: int
    metrics: dict[str, float]
    argmax_flips: int
    rerouted: float | None
    trainer_log_probs: list[Tensor]


@dataclass
class ProbeReport:
    """`rows` maps each fix to its measurement. The first, "none", rescored `rollout`."""

    rollout: Rollout
    recipe: str
    rows: dict[str, Measurement] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def table(self) -> str:
        baseline = self.rows["none"].metrics["tim/k3"]
        heads = ["fix", "tokens", "k3", "cut", "mean |d|", "max |d|", "argmax flips", "rerouted"]
        table = []
        for fix, row in self.rows.items():
            k3, mean, peak = (row.metrics[f"tim/{name}"] for name in ("k3", "abs_diff_mean", "abs_diff_max"))
            cut = "all" if baseline else "-"
            if k3:
                cut = f"{baseline / k3:.1f}x"
            rerouted = "-" if row.rerouted is None else f"{row.rerouted:.2%}"
            table.append(
                [fix, str(row.tokens), f"{k3:.2e}", cut, f"{mean:.2e}", f"{peak:.2e}", str(row.argmax_flips), rerouted]
            )
        return tabulate(table, heads, "plain", disable_numparse=True, colalign=["left"] + ["right"] * 7)

    def __str__(self) -> str:
        dropped = [
            f"{fix}: {row.metrics['tim/non_finite_ratio']:.1%} of the log-probs are not finite, and are left out."
            for fix, row in self.rows.items()
            if row.metrics["tim/non_finite_ratio"]
        ]
        sizes = {fix: row.metrics["tim/k3"] for fix, row in self.rows.items()}
        return "\n".join([self.table, "", *dropped, *self.notes, *advise(sizes, self.recipe == "moe")])

    def capture_records(self) -> list[dict[str, object]]:
        """Returns the measurement with no fix, as the lines of a capture file.

        They have no routes, since a capture's routes are those that the trainer has replayed.
        """
        facts = asdict(self.rollout.sampling)
        pairs = zip(self.rollout.trajectories, self.rows["none"].trainer_log_probs, strict=True)
        return [capture_record(replace(row, routes=None), scores.tolist(), **facts) for row, scores in pairs]


class _ShownScheduler(Scheduler):
    @functools.cached_property
    def _steps(self) -> Iterator[int]:
        return iter(progress(itertools.count(), "Sampling", "step"))

    def step(self) -> list[Request]:
        next(self._steps)
        return super().step()


def probe(
    load: Loader, prompts: Sequence[Sequence[int]], max_new_tokens: int, sampling: Sampling, seed: int = 0
) -> ProbeReport:
    """Returns the built-in engine against one teacher-forced pass.

    `load(dtype)` gives a fresh model, which is changed.
    """
    model = load(torch.bfloat16)
    layout, notes = _layout(model)
    routed = layout is not None
    truncated = sampling.truncates

    def roll(model: Model) -> Rollout:
        return sample(model, prompts, max_new_tokens, sampling, seed, routed)

    result = ProbeReport(roll(model), "moe" if routed else "dense", notes=notes)
    result.rows["none"] = measure(model, result.rollout)
    if truncated:
        result.rows["sampling replay"] = measure(model, result.rollout, sets=True)
    if routed:
        result.rows["routing replay"] = measure(model, result.rollout, routes=True)
    # A fix to the engine changes what it samples, so each of the others needs a rollout of its own.
    use_fp32_lm_head(model)
    rollout = roll(model)
    result.rows["FP32 head"] = measure(model, rollout)
    if routed or truncated:
        fixes = ["routing replay"] if routed else []
        if truncated:
            fixes.append("sampling replay")
        fixes.append("FP32 head")
        result.rows[" + ".join(fixes)] = measure(model, rollout, routes=routed, sets=truncated)
    del model
    model = load(torch.float16)
    try:
        result.rows["float16 on both sides"] = measure(model, roll(model))
    except TimError as error:
        result.notes.append(f"float16 is not measured: {error}.")
    del model
    model = load(torch.bfloat16)
    try:
        make_exact(model)
        self_test(model)
        result.rows["exact"] = measure(model, roll(model), sets=truncated)
    except TimError as error:
        result.notes.append(f"Exact mode is not measured: {error}.")
    return result


def probe_server(
    load: Loader, server: RemoteSampler, prompts: Sequence[Sequence[int]], max_new_tokens: int, seed: int = 0
) -> ProbeReport:
    """Returns a running server, as it is configured, against a local trainer in bf16 with each of its fixes."""
    model = load(torch.bfloat16)
    layout, notes = _layout(model)
    rollout, top_two = sample_server(model, server, prompts, max_new_tokens, seed, layout)
    routed = all(trajectory.routes is not None for trajectory in rollout.trajectories)
    if layout and not routed:
        notes.append("Routing replay is not measured: start the server with --enable-return-routed-experts.")

    result = ProbeReport(rollout, "moe" if layout else "dense", notes=notes)
    result.rows["none"] = measure(model, rollout)
    if routed:
        result.rows["routing replay"] = measure(model, rollout, routes=True)
    use_fp32_lm_head(model)
    float32 = log_probs_are_float32(top_two)
    head = "FP32 head" if float32 else "FP32 head, trainer only"
    result.rows[head] = measure(model, rollout)
    if routed:
        result.rows[f"routing replay + {head}"] = measure(model, rollout, routes=True)
    found = {True: "float32", False: "16-bit", None: "unknown: too few tokens"}[float32]
    notes.append(f"Judging by its log-probs, the output head of {server.engine} is {found}.")
    notes.append("float16 is not measured: a running server's type cannot be changed.")
    return result


def sample_server(
    model: Model,
    server: RemoteSampler,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    seed: int,
    layout: RouteLayout | None,
) -> tuple[Rollout, Tensor]:
    """Also returns the server's two highest log-probs at each position, [positions, 2]."""
    completions = server.sample(prompts, max_new_tokens, seed, layout)
    trajectories = [trajectory for trajectory, _ in completions]
    argmax_ids = [[step[0][1] for step in top] for _, top in completions]
    highest = max(max(*trajectory.token_ids, *ids) for trajectory, ids in zip(trajectories, argmax_ids, strict=True))
    if highest >= model.get_input_embeddings().num_embeddings:
        raise TimError(f"the server returned token {highest}, which this model lacks: it serves {server.model}")
    top_two = [[step[0][0], step[1][0]] for _, top in completions for step in top if len(step) > 1]
    return Rollout(trajectories, argmax_ids, Sampling()), torch.tensor(top_two, dtype=torch.float64).view(-1, 2)


def sample(
    model: Model, prompts: Sequence[Sequence[int]], max_new_tokens: int, sampling: Sampling, seed: int, routes: bool
) -> Rollout:
    if not prompts:
        raise TimError("the probe needs at least one prompt")
    scheduler = _ShownScheduler(model, routing_replay=routes, sampling_replay=sampling.truncates)
    requests = complete(scheduler, prompts, max_new_tokens, sampling, seed)
    return Rollout(
        [request.trajectory() for request in requests], [request.argmax_ids for request in requests], sampling
    )


@torch.no_grad()
def measure(model: Model, rollout: Rollout, routes: bool = False, sets: bool = False) -> Measurement:
    accumulator = MetricAccumulator()
    flips = 0
    sites = torch.zeros(2, dtype=torch.long)
    scores = []
    for start in progress(range(0, len(rollout.trajectories), _SCORING_BATCH), "Scoring", "batch"):
        chunk = rollout.trajectories[start : start + _SCORING_BATCH]
        replay = replay_of(model, chunk) if routes else None
        for index, logits in enumerate(teacher_force(model, chunk, replay), start):
            trajectory = rollout.trajectories[index]
            mask = torch.tensor([trajectory.mask])
            with kernels_of(model):
                scores.append(score_logits(trajectory, logits, rollout.sampling.temperature, sets).cpu())
            engine = torch.tensor([trajectory.rollout_log_probs])
            tally_mismatch(
                Batch(rollout_log_probs=engine, old_log_probs=scores[-1][None], mask=mask, accumulator=accumulator)
            )
            logits = logits[mask[0].nonzero()[:, 0] - 1]
            favourite = torch.tensor(rollout.argmax_ids[index], dtype=torch.long, device=logits.device)
            # By value, since 16-bit logits often tie and a tie is no flip.
            flips += int((logits.gather(1, favourite[:, None])[:, 0] < logits.amax(1)).sum())
        if replay:
            sites += replay.counts.cpu()
    sums = accumulator.read()
    return Measurement(
        int(sums["sampled"]), report(sums), flips, float(sites[0] / sites[1]) if routes else None, scores
    )


def _layout(model: Model) -> tuple[RouteLayout | None, list[str]]:
    try:
        return route_layout(model), []
    except TimError as error:
        has_experts = any("expert" in name for name, _ in model.named_parameters()) or getattr(
            model.config, "is_moe", False
        )
        return None, [f"Routing replay is not measured: {error}."] if has_experts else []
