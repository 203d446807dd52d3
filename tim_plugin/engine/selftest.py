"""Proves on the user's own model and hardware that the engine and the trainer agree, or names where they part."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.types import Device

from tim_plugin.data.trajectory import Trajectory
from tim_plugin.engine.graphs import Graphs
from tim_plugin.engine.offline import padded_inputs, score_logits
from tim_plugin.engine.runner import Runner
from tim_plugin.engine.sampler import Sampling
from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.errors import TimError
from tim_plugin.exact.model import kernels_of
from tim_plugin.hf.dropout import without_dropout
from tim_plugin.hf.types import Model

# Across the kernels' tiles and the cache's blocks. All are cut from one text, so the longer ones share a prefix.
_PROMPT_LENGTHS = (67, 1, 21, 6)
_NEW_TOKENS, _STEP_TOKENS = 4, 41
_WRAPPERS = re.compile(r"_(fsdp|checkpoint)_wrapped_module\.?")


@dataclass
class Trace:
    """A fingerprint of each row that each module returned, in the order in which the modules first returned.

    Rows are compared as sets, so it does not matter how either side laid its tokens out.
    """

    rows: dict[str, set[int]] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)

    def require_within(self, other: "Trace", sides: str) -> None:
        for name, rows in self.rows.items():
            if missing := rows - other.rows.get(name, rows):
                raise TimError(
                    f"exact mode's self-test failed: {name} ({self.classes[name]}) is the first module whose output "
                    f"differs between {sides}, in {len(missing)} of {len(rows)} rows. Check that both have the same "
                    "weights and types, no dropout, and no other library's kernel there; else switch exact mode off"
                )


def plain_name(name: str) -> str:
    """A module's or a buffer's name without what FSDP and PEFT add to it."""
    return _WRAPPERS.sub("", name).removeprefix("base_model.model.").rstrip(".")


@contextmanager
def tracing(model: Model) -> Iterator[Trace]:
    trace = Trace()

    def note(name: str, module: nn.Module, _: object, output: object) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if isinstance(output, Tensor) and output.is_floating_point() and output.dim() > 1 and output.numel():
            bits = output.detach().float().flatten(0, -2).contiguous().view(torch.int32).cpu()
            factors = torch.randint(2**62, bits.shape[1:], generator=torch.Generator().manual_seed(0)) | 1
            trace.rows.setdefault(name, set()).update((bits * factors).sum(-1).tolist())
            trace.classes[name] = type(module).__name__

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(functools.partial(note, plain_name(name))))
        yield trace


@dataclass
class Evidence:
    """What an engine sampled, and what its modules returned on the way."""

    trajectories: list[Trajectory]
    trace: Trace


@torch.no_grad()
def self_test(model: Model, stages: Sequence[str | torch.device] = ()) -> Evidence:
    """Raise unless chunked, batched, cached decoding gives the bits of a padded pass and of a packed one."""
    evidence = _sample(model, stages)
    if len(stages) < 2:  # a split model runs only in the engine, and meets its trainer in `check_trainer`
        with without_dropout(model):
            check_trainer(model, evidence)
    return evidence


@torch.no_grad()
def check_trainer(model: Model, evidence: Evidence, device: Device = None) -> None:
    """Raise unless `model`, which may be another copy in another process, reproduces `evidence`."""
    trajectories, device = evidence.trajectories, device or model.device
    padded, lengths = padded_inputs(trajectories, device), list(map(len, trajectories))
    real = padded["attention_mask"].bool()
    packed = {"input_ids": padded["input_ids"][real][None], "position_ids": (real.cumsum(1) - 1)[real][None]}
    for layout, inputs in (("padded", padded), ("packed", packed)):
        with tracing(model) as trace:
            logits = model(**inputs, use_cache=False).logits
        sides = f"the engine and the trainer's {layout} batch"
        evidence.trace.require_within(trace, sides)
        by_row = logits if layout == "padded" else logits[0].split(lengths)
        for trajectory, row in zip(trajectories, by_row, strict=True):
            with kernels_of(model):
                scores = score_logits(trajectory, row, 1.0, sampling_replay=False)
            if scores.tolist() != list(trajectory.rollout_log_probs):
                raise TimError(
                    f"exact mode's self-test failed: every module agrees between {sides}, but the log-softmax after "
                    "them does not. Switch exact mode off"
                )


def enable_graphs(scheduler: Scheduler, evidence: Evidence) -> bool:
    """Decode through CUDA graphs from now on, if the self-test's rollout comes out the same with them."""
    runner = scheduler.runner
    if not isinstance(runner, Runner) or runner.pipeline or scheduler.busy:
        return False
    runner.graphs = Graphs(runner.decode, scheduler.model.device)
    if _columns(_roll(scheduler)) != _columns(evidence.trajectories):
        runner.graphs.give_up("the self-test's log-probs differ with it")
    if runner.graphs.failure:
        runner.graphs = None
    return runner.graphs is not None


def _columns(trajectories: list[Trajectory]) -> list[object]:
    return [(each.token_ids, each.rollout_log_probs) for each in trajectories]


def _sample(model: Model, stages: Sequence[str | torch.device]) -> Evidence:
    with tracing(model) as trace:
        return Evidence(_roll(Scheduler(model, max_step_tokens=_STEP_TOKENS, stages=stages)), trace)


def _roll(scheduler: Scheduler) -> list[Trajectory]:
    vocabulary = scheduler.model.get_input_embeddings().num_embeddings
    text = torch.randint(vocabulary, (max(_PROMPT_LENGTHS),), generator=torch.Generator().manual_seed(0)).tolist()
    text = text[: max(1, (scheduler.context_length or len(text)) - _NEW_TOKENS)]
    requests = [Request(text[:length], _NEW_TOKENS, Sampling(), length) for length in _PROMPT_LENGTHS]
    scheduler.run(requests)
    return [request.trajectory() for request in requests]
