"""`locate`, for two Hugging Face models."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tim_plugin.data.diagnoses import Location, Phase
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.doctor.locate.compare import ActivationPatcher, Errors, judge, rounding
from tim_plugin.doctor.locate.hooks import SiteHooks, Spot, Visitor
from tim_plugin.doctor.locate.sites import TOWER, every_module
from tim_plugin.doctor.locate.tower import TowerTrace, patch_layout
from tim_plugin.doctor.locate.traces import Trace
from tim_plugin.errors import TimError
from tim_plugin.hf.dropout import without_dropout
from tim_plugin.hf.precision import fast_matmul
from tim_plugin.hf.structure import whole_models
from tim_plugin.hf.types import Model
from tim_plugin.hf.vision import image_inputs, image_token_id
from tim_plugin.log import progress

# Rows are taken until this many positions are traced. A long row has one stretch, and some positions before it.
_POSITIONS = 512
_STRETCH = 192
_SPREAD = 64
_MOST_ROWS = 16

# A row goes wrong at a third of its worst gap, and the stretch starts this much earlier.
_ONSET = 3
_LEAD_IN = 32

Pixels = Mapping[str, Tensor]


class _Stretch(NamedTuple):
    """The start of a row, the positions to trace in it, and the first of them to decode."""

    ids: Tensor
    positions: Tensor
    decoded: int
    pixels: Pixels | None

    def inputs(self, model: Model, end: int | None = None) -> dict[str, Tensor]:
        if not self.pixels:
            return {}
        return image_inputs(model, self.pixels, self.ids[None, :end])


@torch.no_grad()
def locate(
    engine: Model, trainer: Model, trajectories: Sequence[Trajectory], images: Sequence[Pixels | None] | None = None
) -> Location:
    """Returns the first module whose output differs between the two by more than their precision explains.

    The engine runs the trajectories' tokens in one pass, and token by token on its KV cache. Each of the trainer's
    modules is given the engine's inputs, so a difference does not spread. The models may be in other types and on
    other devices. They run without dropout, and are left as they were.

    `images` has, for each trajectory, what the image processor returns for its images, or None. The vision tower and
    the projector are compared on those.
    """
    for role, model in (("engine", engine), ("trainer", trainer)):
        if not whole_models(model):
            raise TimError(f"locate needs two Hugging Face models; the {role} is a {type(model).__name__}")
    if images is not None and len(images) != len(trajectories):
        raise TimError(f"locate has images for {len(images)} trajectories, and is given {len(trajectories)}")
    pairs = zip(trajectories, images or [None] * len(trajectories), strict=True)
    rows = [(row, pixels) for row, pixels in pairs if any(row.mask)]
    if not rows:
        raise TimError("locate needs a trajectory with a sampled token, such as `generate` returns")
    engine = whole_models(engine)[0]
    trainer = whole_models(trainer)[0]
    vocabulary = min(model.get_input_embeddings().num_embeddings for model in (engine, trainer))
    if (highest := max(max(row.token_ids) for row, _ in rows)) >= vocabulary:
        raise TimError(f"a trajectory holds token {highest}, but the models have {vocabulary} tokens")
    size = rounding(weight.dtype for model in (engine, trainer) for weight in model.parameters())
    phases: dict[Phase, list[Errors]] = {"prefill": [], "decode": []}
    with without_dropout(engine), without_dropout(trainer):
        for row in progress(_choose(trainer, rows), "Comparing modules", "row"):
            phases["prefill"] += _compare(trainer, row, *_record(engine, row, len(row.ids)), size)
            phases["decode"] += _compare(trainer, row, *_record(engine, row, row.decoded), size)
    if (found := judge(phases, size)) is None or not any(name.startswith("layer") for name in found.layers):
        raise TimError("the two models have no layer of the same name and shape")
    return found


def _choose(trainer: Model, rows: Sequence[tuple[Trajectory, Pixels | None]]) -> list[_Stretch]:
    """Returns the worst rows. One with images comes first, so that the vision tower is not left out."""
    ranked = []
    for row, pixels in rows[: 4 * _MOST_ROWS]:
        ids = torch.as_tensor(row.token_ids)
        mask = torch.as_tensor(row.mask).bool()
        inputs = image_inputs(trainer, pixels, ids[None]) if pixels else {}
        with fast_matmul(trainer):
            logits = trainer(input_ids=ids[None].to(trainer.device), use_cache=False, **inputs).logits[0, :-1]
        scores = -nn.functional.cross_entropy(logits.float(), ids[1:].to(logits.device), reduction="none").cpu()
        gaps = ((scores - torch.as_tensor(row.rollout_log_probs)[1:]).abs() * mask[1:]).nan_to_num(1e3)
        onset = int((gaps >= gaps.max() / _ONSET).int().argmax())
        start = max(min(onset - _LEAD_IN, len(ids) - _STRETCH), 0)
        end = min(start + _STRETCH, len(ids))
        earlier = torch.linspace(0, start, _SPREAD).long()
        positions = torch.cat([earlier, torch.arange(start, end)]).unique()
        # All images go into the first pass.
        is_image = ids == ((image_token_id(trainer.config) if pixels else None) or -1)
        images_end = int(is_image.nonzero().max()) + 1 if is_image.any() else 0
        decoded = max(start, int(mask.int().argmax()), images_end)
        ranked.append(
            (float(gaps.sum() / mask.sum()), _Stretch(ids[: max(end, images_end)], positions, decoded, pixels))
        )
    worst = [stretch for _, stretch in sorted(ranked, key=lambda pair: -pair[0])]
    first = next((index for index, stretch in enumerate(worst) if stretch.pixels), 0)
    worst.insert(0, worst.pop(first))
    chosen: list[_Stretch] = []
    for stretch in worst[:_MOST_ROWS]:
        if sum(len(earlier.positions) for earlier in chosen) < _POSITIONS:
            chosen.append(stretch)
    return chosen


def _layout(start: int, end: int, values: Tensor) -> tuple[int, Tensor] | None:
    """transformers keeps tokens in the first dimension after the batch's, or after the heads'."""
    count = end - start
    shape = values.shape
    dims = [dim for dim in range(values.dim()) if shape[dim] == count]
    if count > 1 and values.dim() > 3 and shape[-2:] == (count, count):  # attention's weights
        return None
    return (dims[0], torch.arange(start, end)) if dims else None


@contextmanager
def _tapped(model: Model, visit: Visitor) -> Iterator[Callable[..., Any]]:
    """Yields a function that runs one row's tokens. What the model does to the head's output counts as the head's."""
    head = next((name for name, module in model.named_modules() if module is model.get_output_embeddings()), "logits")

    def run(ids: Tensor, **inputs: object) -> Any:
        output = model(input_ids=ids[None].to(model.device), **inputs)
        visit(Spot("logits", head, head.rpartition(".")[2]), output.logits)
        return output

    with SiteHooks(every_module(model), visit, whole=True).attached(), fast_matmul(model):
        yield run


def _record(engine: Model, row: _Stretch, decoded: int) -> tuple[Trace, TowerTrace]:
    """Returns the language model's trace, and the tower's. Tokens from `decoded` on go through one at a time."""
    ids = row.ids
    text = Trace(row.positions)
    tower = TowerTrace()
    start = 0
    end = decoded

    def visit(spot: Spot, values: Tensor) -> None:
        if spot.layer.startswith(TOWER):
            tower.record(spot, values)
        else:
            text.record(partial(_layout, start, end), spot, values)

    inputs: Mapping[str, object] = row.inputs(engine, end)
    with _tapped(engine, visit) as run:
        while end <= len(ids):
            output = run(ids[start:end], use_cache=decoded < len(ids), **inputs)
            inputs = {name: output[name] for name in ("past_key_values", "cache_params") if name in output}
            if end < len(ids) and not inputs:
                raise TimError(f"{type(engine).__name__} returns no cache, so it cannot decode")
            start = end
            end = end + 1
    return text, tower


def _compare(trainer: Model, row: _Stretch, trace: Trace, patches: TowerTrace, size: float) -> list[Errors]:
    text = ActivationPatcher(trace, partial(_layout, 0, len(row.ids)))
    tower = ActivationPatcher(patches.first, patch_layout)

    def visit(spot: Spot, values: Tensor) -> Tensor | None:
        if spot.layer.startswith(TOWER):
            return tower(spot, patches.with_rest(spot, values))
        return text(spot, values)

    with _tapped(trainer, visit) as run:
        run(row.ids, use_cache=False, **row.inputs(trainer))
        text.shake(size)
        tower.shake(size)
        run(row.ids, use_cache=False, **row.inputs(trainer))
    return [*tower.errors.values(), *text.errors.values()]
