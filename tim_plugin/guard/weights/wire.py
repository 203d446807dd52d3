"""A fingerprint's entries as bytes: a compressed description, the sums in 32 bits, and the samples in 16."""

import json
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tim_plugin.errors import TimError
from tim_plugin.guard.weights.entries import Entry
from tim_plugin.guard.weights.sums import MODULUS, Array, Sums

_FORMAT = b"tim1"
# The format, the bytes of the description, and the number of words.
_HEADER = struct.Struct("<4sQQ")


def encode(entries: Mapping[str, Entry]) -> bytes:
    """Entries of one form, such as a tensor of each layer, are described once and converted together."""
    groups: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name, entry in entries.items():
        groups[_form(entry)].append(name)
    words, samples = [np.zeros(0, np.int64)], [np.zeros(0, np.float32)]
    for names in groups.values():
        members = [entries[name] for name in names]
        words += [_words(alike) for alike in zip(*map(_all_sums, members), strict=True)]
        samples += [each.sample.ravel() for each in members]
    places = {name: place for place, name in enumerate(entries)}
    described = [list(entries), [(form, [places[name] for name in names]) for form, names in groups.items()]]
    text, sums = zlib.compress(json.dumps(described).encode()), np.concatenate(words).astype("<u4")
    halves = (np.concatenate(samples).view(np.uint32) >> 16).astype("<u2")
    return b"".join((_HEADER.pack(_FORMAT, len(text), len(sums)), text, sums.tobytes(), halves.tobytes()))


def decode(data: bytes) -> dict[str, Entry]:
    if not data.startswith(_FORMAT):
        raise TimError("this fingerprint is in another format. Use the same version of tim-plugin on both sides")
    (_, length, count), start = _HEADER.unpack_from(data), _HEADER.size
    names, groups = json.loads(zlib.decompress(data[start : start + length]))
    words = np.frombuffer(data, "<u4", count, start + length).astype(np.int64)
    samples = (np.frombuffer(data[start + length + 4 * count :], "<u2").astype(np.uint32) << 16).view(np.float32)
    entries = {}
    for (shape, dtype, segments, experts, is_buffer, same_as, sampled, dtypes, sizes), places in groups:
        by_sums = []
        for matrices, *spans in sizes:
            size = len(places) * matrices * sum(spans)
            by_sums.append(_sums(words[:size].reshape(len(places), matrices, -1), *spans[1:3]))
            words = words[size:]
        size = len(places) * sampled[0] * sampled[1]
        ours, samples = samples[:size].reshape(len(places), *sampled), samples[size:]
        shape, traits = tuple(shape), (tuple(segments), experts and tuple(experts), is_buffer, same_as)
        for place, sample, *every in zip(places, ours, *by_sums, strict=True):
            sums = dict(zip(dtypes, every, strict=False))
            pools = dict(zip(dtypes, every[len(dtypes) :], strict=False))
            entries[place] = Entry(shape, dtype, sums, sample, *traits, pools or None)
    return {name: entries[place] for place, name in enumerate(names)}


def _all_sums(entry: Entry) -> list[Sums]:
    return [*entry.sums.values(), *(entry.pools or {}).values()]


def _form(entry: Entry) -> tuple[Any, ...]:
    sizes = tuple(
        (len(rows), 2, rows.shape[1], columns.shape[1] - 1, segments.shape[1] - 1)
        for _, rows, columns, segments in _all_sums(entry)
    )
    traits = entry.segments, entry.experts, entry.is_buffer, entry.same_as
    return entry.shape, entry.dtype, *traits, entry.sample.shape, tuple(entry.sums), sizes


def _words(alike: tuple[Sums, ...]) -> Array:
    """The columns and the segments add up to what the rows do, so the last of each is left out."""
    moments, rows, columns, segments = (np.concatenate(each) for each in zip(*alike, strict=True))
    return np.concatenate([moments, rows, columns[:, :-1], segments[:, :-1]], 1).ravel()


def _sums(words: Array, rows: int, columns: int) -> Iterator[Sums]:
    by_row = words[..., 2 : 2 + rows]
    total = by_row.sum(-1, keepdims=True)
    by_column, by_segment = (
        np.concatenate([each, (total - each.sum(-1, keepdims=True)) % MODULUS], -1)
        for each in (words[..., 2 + rows : 2 + rows + columns], words[..., 2 + rows + columns :])
    )
    return map(Sums, words[..., :2], by_row, by_column, by_segment)
