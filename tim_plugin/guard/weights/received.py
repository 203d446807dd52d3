"""Judges the weights that a sync should have delivered."""

import re
from collections import Counter
from collections.abc import Sequence

from tim_plugin.guard.weights.entries import FP8, restored_key
from tim_plugin.guard.weights.faults import Fault, Kind, Reason
from tim_plugin.guard.weights.history import Stale, WeightHistory
from tim_plugin.guard.weights.layouts import Outcome
from tim_plugin.guard.weights.names import TOWER, across_layers, is_adapter, is_scale
from tim_plugin.guard.weights.scales import codes_and_scales
from tim_plugin.guard.weights.sharded import ShardedParam

# Rounding can swallow an update. Tensors that cannot be compared by value are stale once this many of their elements
# should have changed, going by at least so many sampled values.
_VISIBLE_ELEMENTS = 64
MOVED_SAMPLES = 4
# What quantisation adds.
_ADDED = re.compile(r"scale|zero|g_idx|_shape$|_offset$")


class ReceivedCheck:
    """Say `quantized` if the engine rounds weights without changing their dtype."""

    def __init__(self, quantized: bool) -> None:
        self._quantized = quantized
        self._history = WeightHistory()
        # The tensors that a sync has found equal, and so has shown the layout of.
        self.proved: set[str] = set()
        # The forms of FP8 tensor that the engine has been seen to hold as the sync's quantiser makes them.
        self._kept_forms: set[object] = set()
        self._is_up_first: bool | None = None

    def copy(self) -> "ReceivedCheck":
        other = ReceivedCheck(self._quantized)
        other._history = self._history.copy()
        other.proved = set(self.proved)
        other._kept_forms = set(self._kept_forms)
        other._is_up_first = self._is_up_first
        return other

    def __call__(self, weights: Sequence[ShardedParam], version: int, has_adapter: bool) -> list[Fault]:
        self._require_one_order(weights)
        self._note_kept_forms(weights)
        faults = []
        still = []
        for param in weights:
            if not param.parts:
                if not has_adapter and self._has_to_be_sent(param):
                    faults.append(_fault(Kind.UNSENT, param, list(param.shards)))
                continue
            stale = self._history.note(param, version)
            if param.outcome == Outcome.EQUAL:
                if param.name not in self.proved and _shows_layout(param):
                    self.proved.add(param.name)
            elif param.name in self.proved or (param.outcome == Outcome.DIFFERS and self._has_to_be_equal(param)):
                wrong = param.wrong_ranks or list(param.shards)
                stale = [state for state in stale if state.rank in wrong]
                faults.append(_stale(Kind.STALE, param, stale) if stale else _fault(Kind.WRONG, param, wrong))
            elif stale and param.outcome != Outcome.REORDERED and not is_scale(param.name):
                still.append((param, stale))
        return faults + _frozen(still)

    def why_unchecked(self, param: ShardedParam) -> Reason:
        if not param.parts:
            return Reason.QUANTIZED if is_scale(param.name) else Reason.NOT_SENT
        if param.outcome == Outcome.REORDERED:
            return Reason.REORDERED
        if self._is_quantized(param) or is_scale(param.name):
            return Reason.QUANTIZED
        return Reason.TRANSFORMED

    def _require_one_order(self, weights: Sequence[ShardedParam]) -> None:
        """Where no module says whether gate or up comes first, either will do, but only one for the engine's life."""
        fitting = [param for param in weights if param.outcome == Outcome.EQUAL and param.has_open_order]
        fitting = [param for param in fitting if _shows_layout(param) and not is_scale(param.name)]
        if self._is_up_first is None and fitting:
            votes = Counter(param.is_up_first for param in fitting)
            self._is_up_first = votes[True] > votes[False]
        for param in fitting:
            if param.is_up_first != self._is_up_first:
                param.outcome = Outcome.REORDERED

    def _note_kept_forms(self, weights: Sequence[ShardedParam]) -> None:
        """Some kernels quantise again, which changes both codes and scales. If either is as sent, both have to be."""
        for codes, scales in codes_and_scales(weights):
            is_kept = any(param.outcome == Outcome.EQUAL and _shows_layout(param) for param in (codes, scales))
            if codes.first.dtype == FP8 and scales.first.dtype == "float32" and is_kept:
                self._kept_forms |= {_form(codes), _form(scales)}

    def _has_to_be_sent(self, param: ShardedParam) -> bool:
        """Engines make up some tensors of zeros, and may put a shared expert after the routed ones."""
        first = param.first
        is_extra = first.experts is not None and len(first.experts) == 1 and first.experts != (0,)
        if is_extra or is_scale(param.name):
            return False
        is_optional = TOWER.search(param.name) or _ADDED.search(param.name)
        return param.name in self.proved or (first.size > 1 and bool(first.own.total.any()) and not is_optional)

    def _has_to_be_equal(self, param: ShardedParam) -> bool:
        if not param.is_sure or is_adapter(param.name):
            return False
        if is_scale(param.name) or param.first.dtype == FP8:
            return _form(param) in self._kept_forms
        return param.has_sums(restored_key(param.first.dtype)) or not self._is_quantized(param)

    def _is_quantized(self, param: ShardedParam) -> bool:
        dtype = param.first.torch_dtype
        is_matrix = param.first.shape[1] > 1
        return is_matrix and (self._quantized or dtype.itemsize == 1 or not dtype.is_floating_point)


def _shows_layout(param: ShardedParam) -> bool:
    return not all(part.is_uniform for part in param.parts)


def _form(param: ShardedParam) -> tuple[object, ...]:
    """Engines choose a kernel by these."""
    return across_layers(param.name), param.first.shape, param.first.dtype


def _frozen(still: list[tuple[ShardedParam, list[Stale]]]) -> list[Fault]:
    worst = [max(stale, key=lambda state: state.visible) for _, stale in still]
    if sum(state.visible for state in worst) < _VISIBLE_ELEMENTS or sum(state.moved for state in worst) < MOVED_SAMPLES:
        return []
    return [_stale(Kind.FROZEN, param, stale) for param, stale in still if any(state.moved for state in stale)]


def _stale(kind: Kind, param: ShardedParam, stale: list[Stale]) -> Fault:
    return _fault(kind, param, [state.rank for state in stale])._replace(version=stale[0].version)


def _fault(kind: Kind, param: ShardedParam, ranks: list[int]) -> Fault:
    return Fault(kind, param.name, tuple(ranks), expert=param.wrong_expert)
