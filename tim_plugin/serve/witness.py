"""The self-test's part inside vLLM or SGLang: it traces the engine's own steps. Requests and replies are JSON."""

import base64
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tim_plugin.align.shadow import shadowed
from tim_plugin.errors import describe
from tim_plugin.serve.model import ServedModel
from tim_plugin.serve.step import Step
from tim_plugin.serve.traces import FingerprintTrace, tracing_into

# The self-test's own steps are fewer and smaller than this. Others may be running beside them.
_MOST_STEPS = 64
_MOST_TOKENS = 256
_WITNESS = "tim_witness"
END = json.dumps({})


class TracedStep(NamedTuple):
    positions: list[int]
    ids: list[int]
    trace: FingerprintTrace


class _Witness:
    def __init__(self, model: ServedModel) -> None:
        self.steps: list[TracedStep] = []
        self._current: FingerprintTrace | None = None
        self._hidden_states = model.hidden_states
        self._logits = model.logits
        self.hooks = ExitStack()
        self.hooks.enter_context(tracing_into(model, lambda: self._current, model.sharding.local))
        self.hooks.enter_context(shadowed(model, "hidden_states", self._begin_step))
        self.hooks.enter_context(shadowed(model, "logits", self._end_step))

    def _begin_step(self, step: Step, ids: Tensor, positions: Tensor) -> Tensor:
        self._current = None
        if len(self.steps) < _MOST_STEPS and len(ids) <= _MOST_TOKENS:
            self._current = FingerprintTrace()
            self.steps.append(TracedStep(positions.tolist(), ids.tolist(), self._current))
        return self._hidden_states(step, ids, positions)

    def _end_step(self, hidden_states: Tensor) -> Tensor:
        """The next step may replay a graph, and then comes here without having begun."""
        try:
            return self._logits(hidden_states)
        finally:
            self._current = None


def begin_request(buffers: Mapping[str, Tensor]) -> str:
    """Has the engine take the trainer's `buffers`, and trace its steps until `END`."""
    from safetensors.torch import save

    packed = save({name: values.clone(memory_format=torch.contiguous_format) for name, values in buffers.items()})
    return json.dumps({"buffers": base64.b64encode(packed).decode()})


def answer(model: Any, request: str, on_new_buffers: Callable[[ServedModel], None]) -> str:
    """Nothing is raised, since that would end the engine: the reply has a `result`, a `refusal` or an `error`."""
    if not isinstance(model, ServedModel):
        return json.dumps({"refusal": f"the engine runs its own {type(model).__name__}, and not exact mode's model"})
    try:
        return json.dumps({"result": _result(model, json.loads(request), on_new_buffers)})
    except Exception as error:
        return json.dumps({"error": describe(error)})


@torch.inference_mode()  # engines may have made the buffers in that mode
def _result(model: ServedModel, request: dict[str, str], on_new_buffers: Callable[[ServedModel], None]) -> object:
    from safetensors.torch import load

    steps = []
    if witness := vars(model).pop(_WITNESS, None):
        witness.hooks.close()
        steps = witness.steps
    if "buffers" in request:
        buffers = load(base64.b64decode(request["buffers"]))
        for name, own in model.named_buffers():
            own.copy_(buffers.get(name, own))
        on_new_buffers(model)
        vars(model)[_WITNESS] = _Witness(model)
    return [
        (positions, ids, {name: list(rows) for name, rows in trace.rows.items()}, trace.classes)
        for positions, ids, trace in steps
    ]


def trace_of(ranks: Iterable[Any], sequences: Iterable[Sequence[int]]) -> FingerprintTrace:
    """Builds it from each rank's result for `END`: the steps that held nothing but tokens of `sequences`."""
    tokens = {token for sequence in sequences for token in enumerate(sequence)}
    whole = FingerprintTrace()
    for steps in ranks:
        for positions, ids, rows, classes in steps:
            if tokens.issuperset(zip(positions, ids, strict=True)):
                whole.add(FingerprintTrace(rows, classes))
    return whole
