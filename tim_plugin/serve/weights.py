"""Writes the tensors that a trainer sends into a model, or into one rank's share of it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from tim_plugin.errors import TimError
from tim_plugin.serve.sharding import ShardSpec

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
# What PEFT adds to a name.
_PEFT = re.compile(r"^base_model\.model\.|\.base_layer|(?<=\.lora_[AB])\.default")


class WeightTarget(NamedTuple):
    """Says where a sent tensor goes: `part` of the model's tensor `whole`, or nowhere if another rank has it."""

    whole: Tensor
    part: Tensor | None
    cut: ShardSpec | None = None
    is_one_expert: bool = False

    def write(self, name: str, values: Tensor) -> int:
        """Returns the number of elements written."""
        if self.part is None:
            return 0
        own = self.cut.take(values) if self.cut else values
        if own.shape != self.part.shape:
            share = f" as one of {self.cut.pieces} shares" if self.cut else ""
            raise TimError(f"the sync sent {name} shaped {list(values.shape)}; expected {list(self.part.shape)}{share}")
        self.part.copy_(own)
        return own.numel()


def find_place(
    state: Mapping[str, Tensor], name: str, cuts: Mapping[str, ShardSpec] | None = None
) -> WeightTarget | None:
    """Returns None if the model has no such tensor. Syncs send experts one by one, and transformers packs them."""
    cuts = cuts or {}
    name = _PEFT.sub("", name)
    if name in state:
        return WeightTarget(state[name], state[name], cuts.get(name))
    if not (expert := _EXPERT.fullmatch(name)):
        return None
    prefix, number, kind = expert.groups()
    packed = f"{prefix}.down_proj" if kind == "down" else f"{prefix}.gate_up_proj"
    if (whole := state.get(packed)) is None:
        return None
    index = int(number)
    cut = cuts.get(packed)
    if cut and cut.dim == 0:
        piece, index = divmod(index, len(whole))
        if piece != cut.piece:
            return WeightTarget(whole, None)
        cut = None
    elif cut:
        cut = cut._replace(dim=cut.dim - 1, segments=1)
    part = whole[index] if kind == "down" else whole[index].chunk(2)[kind == "up"]
    return WeightTarget(whole, part, cut, is_one_expert=True)


def require_place(state: Mapping[str, Tensor], name: str, cuts: Mapping[str, ShardSpec] | None = None) -> WeightTarget:
    if (place := find_place(state, name, cuts)) is None:
        raise TimError(f"the sync sent {name}, which the engine's model does not have")
    return place
