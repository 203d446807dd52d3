"""`locate`, for two Hugging Face models."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tim_plugin.data.diagnoses import Location, Phase
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.doctor.locate.compare import ActivationPatcher, Errors, judge, rounding
from tim_plugin.doctor.locate.hooks import Hooks, Spot, Visitor
from tim_plugin.doctor.locate.sites import every_module
from tim_plugin.doctor.locate.traces import Trace
from tim_plugin.errors import TimError
from tim_plugin.hf.dropout import without_dropout
from tim_plugin.hf.precision import fast_matmul
from tim_plugin.hf.structure import whole_models
from tim_plugin.hf.types import Model
from tim_plugin.log import progress

# Rows are taken until this many positions are traced. A long row has one stretch, and some positions before it.
_POSITIONS, _STRETCH, _SPREAD, _MOST_ROWS = 512, 192, 64, 16
_ONSET, _LEAD_IN = 3, 32  # a row goes wrong at a third of its worst gap, and the stretch starts this much earlier


@torch.no_grad()
def locate(engine: Model, trainer: Model, trajectories: Sequence[Trajectory]) -> Location:
    """The first module whose output differs between the two by more than their precision explains.

    The engine runs the trajectories' tokens in one pass, and token by token on its KV cache. Each of the trainer's
    modules is given the engine's inputs, so a difference does not spread. The models may be in other types and on
    other devices. They run without dropout, and are left as they were.
    """
    for role, model in (("engine", engine), ("trainer", trainer)):
        if not whole_models(model):
            raise TimError(f"locate needs two Hugging Face models; the {role} is a {type(model).__name__}")
    rows = [each for each in trajectories if any(each.mask)]
    if not rows:
        raise TimError("locate needs a trajectory with a sampled token, such as `generate` returns")
    engine, trainer = whole_models(engine)[0], whole_models(trainer)[0]
    vocabulary = min(model.get_input_embeddings().num_embeddings for model in (engine, trainer))
    if (highest := max(max(each.token_ids) for each in rows)) >= vocabulary:
        raise TimError(f"a trajectory holds token {highest}, but the models have {vocabulary} tokens")
    size = rounding(weight.dtype for model in (engine, trainer) for weight in model.parameters())
    phases: dict[Phase, list[Errors]] = {"prefill": [], "decode": []}
    with without_dropout(engine), without_dropout(trainer):
        for ids, positions, decoded in progress(_choose(trainer, rows), "Comparing modules", "row"):
            for phase, start in (("prefill", len(ids)), ("decode", decoded)):
                phases[phase] += _compare(trainer, ids, _record(engine, ids, positions, start), size)  # type: ignore[index]
    if (found := judge(phases, size)) is None or not any(name.startswith("layer") for name in found.layers):
        raise TimError("the two models have no layer of the same name and shape")
    return found


def _choose(trainer: Model, rows: Sequence[Trajectory]) -> list[tuple[Tensor, Tensor, int]]:
    """The worst rows, each with the positions to trace, and the first of them to decode."""
    ranked = []
    for row in rows[: 4 * _MOST_ROWS]:
        ids, mask = torch.as_tensor(row.token_ids), torch.as_tensor(row.mask).bool()
        with fast_matmul(trainer):
            logits = trainer(input_ids=ids[None].to(trainer.device), use_cache=False).logits[0, :-1]
        scores = -nn.functional.cross_entropy(logits.float(), ids[1:].to(logits.device), reduction="none").cpu()
        gaps = ((scores - torch.as_tensor(row.rollout_log_probs)[1:]).abs() * mask[1:]).nan_to_num(1e3)
        onset = int((gaps >= gaps.max() / _ONSET).int().argmax())
        start = max(min(onset - _LEAD_IN, len(ids) - _STRETCH), 0)
        end = min(start + _STRETCH, len(ids))
        earlier = torch.linspace(0, start, _SPREAD).long()
        positions = torch.cat([earlier, torch.arange(start, end)]).unique()
        ranked.append((-float(gaps.sum() / mask.sum()), ids[:end], positions, max(start, int(mask.int().argmax()))))
    chosen: list[tuple[Tensor, Tensor, int]] = []
    for _, ids, positions, decoded in sorted(ranked, key=lambda each: each[0])[:_MOST_ROWS]:
        if sum(len(each[1]) for each in chosen) < _POSITIONS:
            chosen.append((ids, positions, decoded))
    return chosen


def _layout(start: int, end: int, values: Tensor) -> tuple[int, Tensor] | None:
    """transformers keeps tokens in the first dimension after the batch's, or after the heads'."""
    count, shape = end - start, values.shape
    dims = [dim for dim in range(values.dim()) if shape[dim] == count]
    if count > 1 and values.dim() > 3 and shape[-2:] == (count, count):  # attention's weights
        return None
    return (dims[0], torch.arange(start, end)) if dims else None


@contextmanager
def _tapped(model: Model, visit: Visitor) -> Iterator[Callable[..., Any]]:
    """A function that runs one row's tokens. What the model does to the head's output counts as the head's."""
    head = next((name for name, each in model.named_modules() if each is model.get_output_embeddings()), "logits")

    def run(ids: Tensor, **inputs: object) -> Any:
        output = model(input_ids=ids[None].to(model.device), **inputs)
        visit(Spot("logits", head, head.rpartition(".")[2]), output.logits)
        return output

    with Hooks(every_module(model), visit, whole=True).attached(), fast_matmul(model):
        yield run


def _record(engine: Model, ids: Tensor, positions: Tensor, decoded: int) -> Trace:
    """Tokens from `decoded` on go through one at a time."""
    trace, start, end = Trace(positions), 0, decoded
    cache: dict[str, object] = {}
    with _tapped(engine, lambda spot, values: trace.record(partial(_layout, start, end), spot, values)) as run:
        while end <= len(ids):
            output = run(ids[start:end], use_cache=decoded < len(ids), **cache)
            cache = {name: output[name] for name in ("past_key_values", "cache_params") if name in output}
            if end < len(ids) and not cache:
                raise TimError(f"{type(engine).__name__} returns no cache, so it cannot decode")
            start, end = end, end + 1
    return trace


def _compare(trainer: Model, ids: Tensor, trace: Trace, size: float) -> list[Errors]:
    feeder = ActivationPatcher(trace, partial(_layout, 0, len(ids)))
    with _tapped(trainer, feeder) as run:
        run(ids, use_cache=False)
        feeder.shake(size)
        run(ids, use_cache=False)
    return list(feeder.errors.values())
