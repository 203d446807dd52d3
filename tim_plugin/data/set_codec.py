"""Sampling sets and top log-probs as base64 text, which passes through every transport unchanged.

After a header come the sizes and the ids, each in as few bytes as the largest needs, and then any float32 log-probs.
"""

import base64
import struct

import numpy as np
import torch
from torch import Tensor

from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.top_log_probs import TopLogProbs

# The number of positions, and the bytes of a size and of an id.
_HEADER = struct.Struct("<IBB")


def encode_sets(sets: SamplingSets) -> str:
    return base64.b64encode(_pack(sets)).decode()


def encode_top(top: TopLogProbs) -> str:
    return base64.b64encode(_pack(top.tokens) + top.log_probs.numpy().astype("<f4").tobytes()).decode()


def decode_sets(text: str) -> SamplingSets:
    return _unpack(text)[0]


def decode_sizes(text: str | None) -> Tensor | None:
    """Returns the sizes of the sets in a row that has any."""
    return decode_sets(text).sizes if text else None


def decode_top(text: str) -> TopLogProbs:
    tokens, rest = _unpack(text)
    return TopLogProbs(tokens, torch.from_numpy(np.frombuffer(rest, "<f4").astype(np.float32)))


def _pack(sets: SamplingSets) -> bytes:
    sizes = _narrow(sets.sizes)
    ids = _narrow(sets.ids)
    return _HEADER.pack(len(sets), sizes.shape[1], ids.shape[1]) + sizes.tobytes() + ids.tobytes()


def _unpack(text: str) -> tuple[SamplingSets, memoryview]:
    data = memoryview(base64.b64decode(text))
    positions, size_bytes, id_bytes = _HEADER.unpack_from(data)
    sizes, data = _widen(data[_HEADER.size :], positions, size_bytes)
    ids, data = _widen(data, int(sizes.sum()), id_bytes)
    return SamplingSets(ids, sizes), data


def _narrow(values: Tensor) -> np.ndarray:
    array = values.numpy().astype("<u4")
    width = max(1, (int(array.max(initial=0)).bit_length() + 7) // 8)
    return array.view(np.uint8).reshape(-1, 4)[:, :width]


def _widen(data: memoryview, count: int, width: int) -> tuple[Tensor, memoryview]:
    """Returns `count` integers, and the bytes after them."""
    wide = np.zeros((count, 4), np.uint8)
    wide[:, :width] = np.frombuffer(data[: count * width], np.uint8).reshape(count, width)
    return torch.from_numpy(wide.view("<i4")[:, 0].astype(np.int32)), data[count * width :]
