"""Takes the sums that a quantising engine should have, from the weights that it is sent."""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from tim_plugin.errors import describe
from tim_plugin.guard.weights.collector import Collector
from tim_plugin.guard.weights.entries import FP8, Entry, dtype_name, restored_key
from tim_plugin.hf.quantization import Scheme, sent_as
from tim_plugin.log import logger

# GPT-2 holds these as [inputs, outputs] and other families do not, which a sent tensor does not show.
_EITHER_WAY = re.compile(r"\.c_(attn|proj|fc)\.")
_EXPERTS = re.compile(r"\.experts\.(gate_up|up|down)_proj$")
_SCALES = "_scale_inv"


class QuantizedCollector:
    """Quantises one matrix at a time, and keeps none of them."""

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme
        # Every FP8 code is a bfloat16 value, for which the fast kernels are built.
        self._collector: Collector | None = Collector([torch.bfloat16 if scheme.keeps_codes else scheme.dtype])

    def add(self, name: str, values: Tensor) -> None:
        """If the quantiser fails, as for want of memory, the sync's quantised weights are left unverified."""
        if self._collector is None:
            return
        try:
            if self._is_quantized(name, values):
                self._add(self._collector, name, values.detach())
        except Exception as error:
            self._collector = None
            logger.debug("The sync's weights were not quantised for its check: %s", describe(error))

    def merged_into(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """`entries` are those of the same tensors as they were sent. The scales become entries of their own."""
        merged = dict(entries)
        if self._scheme.keeps_codes:
            key = FP8
        else:
            key = restored_key(dtype_name(self._scheme.dtype))
        for name, quantized in (self._collector.read() if self._collector else {}).items():
            if name.endswith(_SCALES):
                merged.setdefault(name, quantized)
            elif (sent := entries.get(name)) and (sent.shape, sent.experts) == (quantized.shape, quantized.experts):
                groups = sent.expert_groups
                if groups and quantized.expert_groups:
                    groups = groups | {key: quantized.expert_groups[quantized.dtype]}
                merged[name] = replace(sent, sums=sent.sums | {key: quantized.own}, expert_groups=groups)
        return merged

    def _is_quantized(self, name: str, values: Tensor) -> bool:
        if not values.is_floating_point() or values.element_size() == 1 or not values.numel():
            return False
        is_matrix = values.dim() == 2 and name.endswith("weight") and not _EITHER_WAY.search(name)
        is_experts = values.dim() == 3 and bool(_EXPERTS.search(name))
        return (is_matrix or is_experts) and "lora_" not in name and self._scheme.covers(name)

    def _add(self, collector: Collector, name: str, values: Tensor) -> None:
        if values.dim() == 3:
            prefix, _, projection = name.rpartition(".")
            for expert, matrix in enumerate(values):
                self._add(collector, f"{prefix}.{expert}.{projection}", matrix)
        elif self._scheme.keeps_codes:
            codes, scales = self._scheme.encode(values)
            collector.add(name, codes.bfloat16())
            collector.add(name + _SCALES, scales)
        else:
            collector.add(name, self._scheme.round(values.to(self._scheme.dtype), *sent_as(name, None)))
