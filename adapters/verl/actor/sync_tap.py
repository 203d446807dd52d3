"""Fingerprints what the trainer sends to the engines. On one rank, since every rank gathers whole tensors."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from verl.utils.device import get_device_name

from tim_adapters.patch import Original, patch
from tim_adapters.verl import compat
from tim_plugin.errors import describe
from tim_plugin.guard.weights.collector import Collector
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.guard.weights.quantized import QuantizedCollector
from tim_plugin.hf.quantization import Scheme


class _Tap:
    """One sync's tensors. They are read as they pass, and never gathered twice."""

    def __init__(self, dtype: str, scheme: Scheme | None) -> None:
        self._dtypes = [getattr(torch, dtype, torch.bfloat16)]
        self._scheme = scheme
        self._reset()

    def _reset(self) -> None:
        self._sent: Collector | None = Collector(self._dtypes, spares=True)
        self._quantized = QuantizedCollector(self._scheme) if self._scheme else None
        self._seconds = 0.0
        self._problem = ""
        # The first tensor of each export. A sync with an adapter may make two.
        self._first_names: set[str] = set()

    def take(self) -> tuple[Fingerprint, float]:
        try:
            if self._sent is None:
                raise RuntimeError(self._problem)
            entries = self._sent.read()
            return Fingerprint(self._quantized.merged_into(entries) if self._quantized else entries), self._seconds
        finally:
            self._reset()

    @patch(f"{compat.BACKEND}.get_per_tensor_param", expects=())
    def export(self, original: Original, *args: object, **kwargs: object) -> object:
        """`guard`: fingerprints each tensor that the first training rank sends."""
        weights, peft_config = original(*args, **kwargs)
        return self._tapped(weights), peft_config

    def _tapped(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for index, (name, values) in enumerate(weights):
            started = time.perf_counter()
            try:
                self._add(name, values, is_first=index == 0)
            except Exception as error:  # raised here, it would break the sync
                self._sent = None  # which frees its sums, and passes over all tensors until the next `take` or `start`
                self._quantized = None
                self._problem = f"the trainer's {name} has no fingerprint: {describe(error)}"
            self._seconds += time.perf_counter() - started
            yield name, values

    def _add(self, name: str, values: Tensor, is_first: bool) -> None:
        if self._sent is None:
            return
        if is_first:
            if name in self._first_names:
                raise RuntimeError("it was sent again before the last sync's checksums were computed")
            self._first_names.add(name)
        if hasattr(values, "full_tensor"):  # this rank alone would wait in the gather
            raise TypeError("it is sent in shards")
        self._sent.add(name, values)
        # The host rounds otherwise than the engine's device, as where an adapter's base weights are sent from there.
        if self._quantized and values.device.type == get_device_name():
            self._quantized.add(name, values)


def start(process: Any, dtype: str, scheme: Scheme | None = None) -> None:
    """`dtype` and `scheme` are the engine's."""
    process.tim_tap = _Tap(dtype, scheme)
    _Tap.export.install(process.tim_tap, on=compat.backends(process, "actor")[0])


def take_sent(process: Any) -> tuple[Fingerprint, float]:
    """Returns what was sent since `start` or the last call, and the time that its fingerprint took."""
    return process.tim_tap.take()
