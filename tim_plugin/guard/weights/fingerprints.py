"""A few numbers for each tensor of a model, by which the two sides of a sync are compared."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from tim_plugin.errors import TimError
from tim_plugin.guard.weights import start, wire
from tim_plugin.guard.weights.collector import Collector
from tim_plugin.guard.weights.entries import Entry, Mark, Role
from tim_plugin.guard.weights.modules import tensors_of
from tim_plugin.guard.weights.quantized import QuantizedCollector
from tim_plugin.guard.weights.refresh import confirm_formulas
from tim_plugin.hf.quantization import Scheme, built_in_scheme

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
        """Returns its bytes in Base64, for an engine whose messages are text."""
        return base64.b64encode(self.to_bytes()).decode()

    @classmethod
    def from_text(cls, text: str) -> "Fingerprint":
        return cls.from_bytes(base64.b64decode(text))

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return Fingerprint.from_bytes, (self.to_bytes(),)


def fingerprint(
    weights: nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
    dtypes: Sequence[torch.dtype] = ENGINE_DTYPES,
    quantization: str | Scheme | None = None,
) -> Fingerprint:
    """Reads each tensor once. `dtypes` are those that the engine may round it to; `()` will do for the engine's side.

    `quantization` is what the engine then does to them, in the first of `dtypes`.
    A DTensor is gathered, so every rank of its mesh has to make this call.
    """
    if isinstance(quantization, str):
        quantization = built_in_scheme(quantization, (dtypes or ENGINE_DTYPES)[0])
    collector = Collector(dtypes)
    quantized = QuantizedCollector(quantization) if quantization else None
    if isinstance(weights, nn.Module):
        entries = _read_model(collector, weights)
        if quantized:
            for name, parameter in weights.named_parameters():
                quantized.add(name, _gathered(parameter))
    else:
        for pair in weights.items() if isinstance(weights, Mapping) else weights:
            if not (isinstance(pair, tuple | list) and [*map(isinstance, pair, (str, Tensor))] == [True, True]):
                raise TimError(f"fingerprint takes a module or pairs of a name and a tensor, and got {pair!r:.80}")
            values = _gathered(pair[1])
            collector.add(pair[0], values)
            if quantized:
                quantized.add(pair[0], values)
        entries = collector.read()
    return Fingerprint(quantized.merged_into(entries) if quantized else entries)


def of_engine(
    model: nn.Module, adapter: Iterable[tuple[str, Tensor]] = (), balances_experts: bool = False
) -> Fingerprint:
    entries = _read_model(Collector((), spares=True), model, adapter)
    for name, entry in entries.items():
        is_map = entry.role == Role.BUFFER and "expert" in name and not entry.torch_dtype.is_floating_point
        if balances_experts and (entry.experts or is_map):
            entries[name] = replace(entry, marks=entry.marks | Mark.BALANCED)
    return Fingerprint(entries)


def _read_model(collector: Collector, model: nn.Module, adapter: Iterable[tuple[str, Tensor]] = ()) -> dict[str, Entry]:
    tensors = list(tensors_of(model))
    confirm_formulas(model, tensors)
    collector.add_model(tensors)
    for name, values in adapter:
        collector.add(name, values)
    return start.marked(model, tensors, collector.read())


def _gathered(values: Tensor) -> Tensor:
    return values.detach().full_tensor() if hasattr(values, "full_tensor") else values  # type: ignore[attr-defined]
