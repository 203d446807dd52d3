"""What the engine's modules gave at some positions of one row."""

import base64
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tim_plugin.doctor.locate.hooks import Layout, Spot, by_token

_POSITIONS = "positions"
_SEEN = "seen:"


@dataclass
class Trace:
    """For each key, `values` has a row for each of the sorted `positions`, and `seen` says which were filled."""

    positions: Tensor
    values: dict[str, Tensor] = field(default_factory=dict)
    seen: dict[str, Tensor] = field(default_factory=dict)

    def find(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns which of these are traced, as indices into them and into the trace."""
        rows = torch.searchsorted(self.positions, positions).clamp(max=len(self.positions) - 1)
        found = (self.positions[rows] == positions).nonzero()[:, 0]
        return found, rows[found]

    def record(self, layout: Layout, spot: Spot, values: Tensor) -> None:
        if (place := layout(values)) is None:
            return
        found, rows = self.find(place[1])
        if not len(found):
            return
        taken = by_token(values, place[0])[found.to(values.device)].cpu()
        if spot.key not in self.values:
            self.values[spot.key] = taken.new_zeros(len(self.positions), taken.shape[1])
            self.seen[spot.key] = torch.zeros(len(self.positions), dtype=torch.bool)
        if taken.shape[1] == self.values[spot.key].shape[1]:
            self.values[spot.key][rows] = taken.to(self.values[spot.key].dtype)
            self.seen[spot.key][rows] = True

    def join(self, other: "Trace") -> None:
        """Add what another rank has for the same positions: other layers, or other tokens."""
        for key, values in other.values.items():
            seen = other.seen[key]
            self.values[key] = values.where(seen[:, None], self.values.get(key, values))
            self.seen[key] = seen | self.seen.get(key, seen)

    def encode(self) -> str:
        """Encodes it as text, which every engine's transport passes on."""
        from safetensors.torch import save

        seen = {_SEEN + key: values for key, values in self.seen.items()}
        return base64.b64encode(save({_POSITIONS: self.positions, **self.values, **seen})).decode()

    @classmethod
    def decode(cls, text: str) -> "Trace":
        from safetensors.torch import load

        tensors = load(base64.b64decode(text))
        seen = {key.removeprefix(_SEEN): values for key, values in tensors.items() if key.startswith(_SEEN)}
        return cls(tensors[_POSITIONS], {key: tensors[key] for key in seen}, seen)
