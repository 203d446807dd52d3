"""The part of a live diagnosis that runs beside an engine's model."""

import inspect
import json
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tim_plugin.align.shadow import shadowed
from tim_plugin.doctor.hypotheses import router_bias
from tim_plugin.doctor.live.sides import ROUTER_BIAS, Watch
from tim_plugin.doctor.locate.sites import boundaries, decoder_of
from tim_plugin.doctor.locate.taps import Spot, Taps, flat_layout
from tim_plugin.doctor.locate.traces import Trace
from tim_plugin.hf.settings import Settings, read_settings
from tim_plugin.hf.structure import plain_modules

_ATTRIBUTE = "tim_recorder"


def held_settings(model: nn.Module) -> Settings:
    """What is seen only in the modules."""
    biases = [each for each in router_bias.biases(model) if each.any()]
    if not biases:
        return {}
    return {ROUTER_BIAS: "bfloat16" if all(map(router_bias.is_rounded, biases)) else "float32"}


def answer(model: nn.Module, request: str, group: Any = None) -> str:
    """Carry out a request in JSON: "settings", a `Watch` that starts a trace, or "take", which ends and returns it.

    `group` holds this stage's tensor-parallel ranks, of which only the first returns a trace. Nothing is raised,
    since that would end the engine: the reply is {"result": ...} or {"error": text}.
    """
    try:
        return json.dumps({"result": _result(model, json.loads(request), group)})
    except Exception as error:
        return json.dumps({"error": f"{type(error).__name__}: {error}"})


def _result(model: Any, request: Any, group: Any) -> object:
    if request == "settings":
        return read_settings(model.config) | held_settings(model)
    recorder = vars(model).pop(_ATTRIBUTE, None)
    trace = recorder.stop() if recorder else None
    if request != "take":
        vars(model)[_ATTRIBUTE] = Recorder(model, Watch(**request))
        return None
    if group is not None and dist.get_world_size(group) > 1:
        trace = _whole(trace, group)
    return trace.encode() if trace and trace.values else None


class Recorder:
    """Traces one request among those that the engine runs, from now until `stop`."""

    def __init__(self, model: nn.Module, watch: Watch) -> None:
        self._watch, self._ids = watch, torch.tensor(watch.ids)
        self._trace, self._positions = Trace(torch.tensor(watch.positions)), torch.zeros(0, dtype=torch.long)
        self._layout = flat_layout(lambda count: self._positions if count == len(self._positions) else None)
        backbone = plain_modules(model)[decoder_of(model)[0]]
        with ExitStack() as stack:
            stack.enter_context(Taps(boundaries([model]), self._record, whole=False).attached())
            stack.enter_context(shadowed(backbone, "forward", partial(self._forward, backbone.forward)))
            for module in model.modules():
                if getattr(module, "do_not_compile", None) is False:  # vLLM's compiled code would skip the hooks
                    stack.enter_context(shadowed(module, "do_not_compile", True))
            self._stack = stack.pop_all()

    def stop(self) -> Trace | None:
        """None if the hooks failed."""
        try:
            self._stack.close()
        except Exception:
            return None
        return self._trace

    def _record(self, spot: Spot, values: Tensor) -> None:
        if spot.key.endswith(tuple(self._watch.endings)):
            self._trace.record(self._layout, spot, values)

    def _forward(self, forward: Any, *args: object, **kwargs: object) -> object:
        given = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs
        ids, positions = given.get("input_ids"), given.get("positions", given.get("position_ids"))
        self._positions = torch.zeros(0, dtype=torch.long)
        if isinstance(positions, Tensor) and positions.numel():
            first_axis = positions.reshape(-1, positions.shape[-1])[0].cpu()  # of a multimodal model's three
            self._positions = self._ours(first_axis, ids.flatten().cpu() if isinstance(ids, Tensor) else None)
        return forward(*args, **kwargs)

    def _ours(self, positions: Tensor, ids: Tensor | None) -> Tensor:
        """A batch holds each request's tokens in a run, and then perhaps padding. Others' positions become -1."""
        ours, starts = torch.full_like(positions, -1), (positions.diff() != 1).nonzero()[:, 0] + 1
        for run in torch.arange(len(positions)).tensor_split(starts):
            if self._watch.is_idle or self._is_ours(positions[run], None if ids is None else ids[run]):
                ours[run] = positions[run]
                break
        return ours

    def _is_ours(self, positions: Tensor, ids: Tensor | None) -> bool:
        if ids is None or len(ids) < 2 or positions[-1] >= len(self._ids):
            return False
        return self._ids[positions].equal(ids.long())


def _whole(trace: Trace | None, group: Any) -> Trace | None:
    """Where the ranks hold the same, that is the tensor. Where not, each holds a part of its sum."""
    own = {key: values.double().abs().nansum().item() for key, values in trace.values.items()} if trace else {}
    ranks: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(ranks, own, group=group)
    whole = Trace(trace.positions if trace else torch.zeros(0))
    for key in [key for key in ranks[0] if all(key in rank for rank in ranks)]:
        assert trace
        values = trace.values[key]
        if len({rank[key] for rank in ranks}) > 1:
            total = values.to(torch.float32, copy=True)
            dist.all_reduce(total, group=group)
            values = total.to(values.dtype)
        whole.values[key], whole.seen[key] = values, trace.seen[key]
    return None if dist.get_rank(group) else whole


def read_answers(replies: list[str]) -> list[Any]:
    """Each rank's result, or the first error."""
    parsed = list(map(json.loads, replies))
    for each in parsed:
        if "error" in each:
            raise RuntimeError(f"the engine answered {each['error']}")
    return [each["result"] for each in parsed]


def joined_trace(texts: list[str | None]) -> Trace | None:
    traces = [Trace.decode(text) for text in texts if text]
    for other in traces[1:]:
        traces[0].join(other)
    return traces[0] if traces else None
