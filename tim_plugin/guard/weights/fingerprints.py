"""A few numbers for each tensor of a model, by which the two sides of a sync are compared."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tim_plugin.errors import TimError
from tim_plugin.guard.weights import wire
from tim_plugin.guard.weights.collector import Collector
from tim_plugin.guard.weights.entries import Entry

ENGINE_DTYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """What `fingerprint` returns. It can be pickled; its fields are internal."""

    entries: dict[str, Entry] = field(repr=False)

    def to_bytes(self) -> bytes:
        return wire.encode(self.entries)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Fingerprint":
        return cls(wire.decode(data))

    def to_text(self) -> str:
        """Its bytes in Base64, for an engine whose messages are text."""
        return base64.b64encode(self.to_bytes()).decode()

    @classmethod
    def from_text(cls, text: str) -> "Fingerprint":
        return cls.from_bytes(base64.b64decode(text))

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return Fingerprint.from_bytes, (self.to_bytes(),)


def fingerprint(
    weights: nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
    dtypes: Sequence[torch.dtype] = ENGINE_DTYPES,
) -> Fingerprint:
    """Reads each tensor once. `dtypes` are those that the engine may round it to; `()` will do for the engine's side.

    A DTensor is gathered, so every rank of its mesh has to make this call.
    """
    collector = Collector(dtypes)
    if isinstance(weights, nn.Module):
        collector.add_model(weights)
    else:
        for pair in weights.items() if isinstance(weights, Mapping) else weights:
            if not (isinstance(pair, tuple | list) and [*map(isinstance, pair, (str, Tensor))] == [True, True]):
                raise TimError(f"fingerprint takes a module or pairs of a name and a tensor, and got {pair!r:.80}")
            collector.add(*pair)
    return Fingerprint(collector.read())


def of_engine(model: nn.Module, adapter: Iterable[tuple[str, Tensor]] = ()) -> Fingerprint:
    collector = Collector((), spares=True)
    collector.add_model(model)
    for name, values in adapter:
        collector.add(name, values)
    return Fingerprint(collector.read())
