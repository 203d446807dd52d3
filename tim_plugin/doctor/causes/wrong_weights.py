"""One side's loader put weights in another layout, or left some unloaded."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tim_plugin.data.findings import Side
from tim_plugin.doctor.cause import Cause, Cost
from tim_plugin.doctor.rescore.changes import Change, Description, Pass, Stage
from tim_plugin.doctor.rescore.edits import (
    edited_weights,
    kind_of,
    layer_of,
    weights_of,
)
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.hf.quantization import sent_as
from tim_plugin.log import progress

NAME = "wrong_weights"
FIX = (
    "Check how that side's loader maps, splits and fuses these weights, and what happens to them when it wakes from "
    "sleep. The guard compares the engine's weights with the trainer's after each sync."
)
_FUSED = {"gate_up_proj": 2, "qkv_proj": 3, "query_key_value": 3, "c_attn": 3}
_GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_SWAPS = (("gate_proj", "up_proj"), ("k_proj", "v_proj"), ("q_proj", "k_proj"))
_ALL = "*"


def _first_half_twice(dim: int, weight: Tensor) -> Tensor:
    return torch.cat([weight.chunk(2, dim)[0]] * 2, dim).narrow(dim, 0, weight.shape[dim])


# Each takes a weight whose last two dimensions are [outputs, inputs].
_OF_MATRICES: dict[str, Callable[[Tensor], Tensor]] = {
    "is all zeros": torch.zeros_like,
    "has the two halves of its outputs swapped": lambda weight: weight.roll(weight.shape[-2] // 2, -2),
    "has the two halves of its inputs swapped": lambda weight: weight.roll(weight.shape[-1] // 2, -1),
    "has the first half of its outputs twice": functools.partial(_first_half_twice, -2),
    "has the first half of its inputs twice": functools.partial(_first_half_twice, -1),
    "is transposed": lambda weight: weight.mT.reshape(weight.shape),
}
_OF_EXPERTS: dict[str, Callable[[Tensor], Tensor]] = {
    "has each expert in the next one's place": lambda weight: weight.roll(1, 0),
    "has the two halves of its experts swapped": lambda weight: weight.roll(len(weight) // 2, 0),
    "has the first half of its experts twice": functools.partial(_first_half_twice, 0),
}
_OF_NORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "is all ones": torch.ones_like,
    "is larger by 1": lambda weight: weight + 1,
    "is smaller by 1": lambda weight: weight - 1,
}
_OF_BIASES: dict[str, Callable[[Tensor], Tensor]] = {
    "is left out": torch.zeros_like,
    "is added twice": lambda weight: 2 * weight,
}
_EDITS = _OF_MATRICES | _OF_EXPERTS | _OF_NORMS | _OF_BIASES


@dataclass(frozen=True)
class Loaded(Change):
    """Changes the weights of one `layer`, or of all."""

    layer: int | None
    stage = Stage.WEIGHTS

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        model = run.model
        weights = {name: _oriented(model, name, weight.data) for name, weight in weights_of(model).items()}

        def edit(name: str, _: Tensor) -> Tensor | None:
            if self.layer in (None, layer_of(name)):
                values = self.edit(name, weights)
            else:
                values = None
            return None if values is None else _oriented(model, name, values)

        run.contexts.append(edited_weights(model, edit))

    def edit(self, name: str, weights: Mapping[str, Tensor]) -> Tensor | None:
        raise NotImplementedError

    def described(self, what: str, setting: str) -> Description:
        return Description(what + ("" if self.layer is None else f" in layer {self.layer}"), FIX, setting)


def _oriented(model: nn.Module, name: str, weight: Tensor) -> Tensor:
    """Transposes to [outputs, inputs], and back."""
    is_transposed = sent_as(name, model.get_submodule(name.rpartition(".")[0]))[1]
    return weight.mT if is_transposed and weight.dim() > 1 else weight


@dataclass(frozen=True)
class Misloaded(Loaded):
    kinds: tuple[str, ...]
    how: str

    def edit(self, name: str, weights: Mapping[str, Tensor]) -> Tensor | None:
        return _EDITS[self.how](weights[name]) if kind_of(name) in self.kinds else None

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return self.described(f"{' and '.join(self.kinds)} {self.how}", self.kinds[0])


@dataclass(frozen=True)
class Swapped(Loaded):
    pair: tuple[str, str]

    def edit(self, name: str, weights: Mapping[str, Tensor]) -> Tensor | None:
        for ours, theirs in (self.pair, self.pair[::-1]):
            if ours in name:
                return weights[name.replace(ours, theirs)].view_as(weights[name])
        return None

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return self.described(f"{' and '.join(self.pair)} are swapped", self.pair[0])


@dataclass(frozen=True)
class Interleaved(Loaded):
    """A fused matrix has its `parts` end to end, or in interleaved `pieces`. A side takes one for the other."""

    parts: tuple[str, ...]
    pieces: int
    is_inverse: bool

    def edit(self, name: str, weights: Mapping[str, Tensor]) -> Tensor | None:
        own = next((part for part in self.parts if re.search(rf"\.{part}\b", name)), None)
        if own is None:
            return None
        dim = -1 if name.endswith("bias") else -2
        values = [weights[name.replace(own, part)] for part in self.parts]
        sizes = [part.shape[dim] for part in values]
        places = torch.arange(sum(sizes))
        parts = places.chunk(_FUSED[own]) if own in _FUSED else places.split(sizes)
        order = torch.cat([part.view(self.pieces or len(part), -1) for part in parts], 1).flatten()
        order = order.argsort() if self.is_inverse else order
        fused = torch.cat(values, dim).index_select(dim, order.to(values[0].device))
        return fused.split(sizes, dim)[self.parts.index(own)]

    def describe(self, scorer: Scorer, side: Side) -> Description:
        pieces = f"in {self.pieces} pieces" if self.pieces else "row by row"
        return self.described(f"the fused {', '.join(self.parts)} is split as if interleaved {pieces}", self.parts[0])


@dataclass(frozen=True)
class TiledHeads(Loaded):
    """Query head h is paired with key-value head h mod `groups`, as `repeat` in place of `repeat_interleave` gives."""

    heads: int
    groups: int

    def edit(self, name: str, weights: Mapping[str, Tensor]) -> Tensor | None:
        if not re.search(r"q_proj|o_proj\.weight", name):
            return None
        dim = 0 if "q_proj" in name else 1
        order = torch.arange(weights[name].shape[dim]).view(self.heads // self.groups, self.groups, -1).transpose(0, 1)
        return weights[name].index_select(dim, order.flatten().to(weights[name].device))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return self.described("the query heads are paired with other key-value heads", "num_key_value_heads")


def _misloads(weights: Mapping[str, Tensor], layer: int | None) -> Iterator[Change]:
    kinds = {kind_of(name): weight for name, weight in weights.items() if layer in (None, layer_of(name))}
    biases = tuple(kind for kind in kinds if kind.endswith("bias"))
    norms = tuple(kind for kind, weight in kinds.items() if weight.dim() == 1 and kind not in biases)
    experts = tuple(kind for kind, weight in kinds.items() if weight.dim() == 3)
    matrices = tuple(kind for kind, weight in kinds.items() if weight.dim() > 1)
    squares = tuple(kind for kind in matrices if kinds[kind].shape[-1] == kinds[kind].shape[-2])
    yield from (Misloaded(layer, (kind,), how) for kind in matrices for how in _OF_MATRICES)
    groups = [(experts, _OF_EXPERTS), (squares, ["is transposed"]), (norms, _OF_NORMS), (biases, _OF_BIASES)]
    if layer is None:
        groups += [((kind,), _OF_NORMS) for kind in norms] + [((kind,), _OF_BIASES) for kind in biases]
        groups.append((tuple(kind for kind in norms if _ALL in kind), _OF_NORMS))
        groups.append((tuple(kind for kind in biases if re.search("o_proj|down_proj|c_proj", kind)), _OF_BIASES))
    yield from (Misloaded(layer, group, how) for group, edits in groups if group for how in edits)


def trials(fit: Fit) -> Iterator[Change]:
    if fit.is_verified:
        return
    weights = weights_of(fit.scorer.model)
    config = fit.scorer.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    groups = getattr(config, "num_key_value_heads", None) or heads

    def exists(part: str) -> bool:
        return any(re.search(rf"\.{part}\b", name) for name in weights)

    yield from (Swapped(None, pair) for pair in _SWAPS if exists(pair[0]))
    for parts in (*_GROUPS, *((name,) for name in _FUSED)):
        for pieces in dict.fromkeys((2, 3, 4, groups, 0)) if exists(parts[0]) else ():
            yield from (Interleaved(None, parts, pieces, is_inverse) for is_inverse in (False, True))
    if groups < heads:
        yield TiledHeads(None, heads, groups)
    last = max((layer_of(name) or 0 for name in weights), default=0)
    for layer in progress(dict.fromkeys((None, last, 0)), "Trying layouts", "scope"):
        yield from _misloads(weights, layer)


CAUSE = Cause(NAME, trials=trials, cost=Cost.SWEEP, order=1)
