"""A fingerprint's entries as bytes: a compressed description, the sums in 32 bits, and the samples in 16."""

import json
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tim_plugin.errors import TimError
from tim_plugin.guard.weights.entries import Entry, Mark, Role
from tim_plugin.guard.weights.sums import MODULUS, Array, Sums

_FORMAT = b"tim2"
# The format, the bytes of the description, and the number of words.
_HEADER = struct.Struct("<4sQQ")


def encode(entries: Mapping[str, Entry]) -> bytes:
    """Entries of one form, such as a tensor of each layer, are described once and converted together."""
    by_form: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name, entry in entries.items():
        by_form[_form(entry)].append(name)
    words = [np.zeros(0, np.int64)]
    samples = [np.zeros(0, np.float32)]
    for names in by_form.values():
        members = [entries[name] for name in names]
        words += [_words(alike) for alike in zip(*map(_all_sums, members), strict=True)]
        samples += [member.sample.ravel() for member in members]
    places = {name: place for place, name in enumerate(entries)}
    described = [list(entries), [(form, [places[name] for name in names]) for form, names in by_form.items()]]
    text = zlib.compress(json.dumps(described).encode())
    sums = np.concatenate(words).astype("<u4")
    halves = (np.concatenate(samples).view(np.uint32) >> 16).astype("<u2")
    return b"".join((_HEADER.pack(_FORMAT, len(text), len(sums)), text, sums.tobytes(), halves.tobytes()))


def decode(data: bytes) -> dict[str, Entry]:
    if not data.startswith(_FORMAT):
        raise TimError("this fingerprint is in another format. Use the same version of tim-plugin on both sides")
    _, length, count = _HEADER.unpack_from(data)
    start = _HEADER.size + length
    names, forms = json.loads(zlib.decompress(data[_HEADER.size : start]))
    words = np.frombuffer(data, "<u4", count, start).astype(np.int64)
    samples = (np.frombuffer(data[start + 4 * count :], "<u2").astype(np.uint32) << 16).view(np.float32)
    entries = {}
    for (shape, dtype, listed, sampled, dtypes, sizes), places in forms:
        by_sums = []
        for matrices, *spans in sizes:
            size = len(places) * matrices * sum(spans)
            by_sums.append(_sums(words[:size].reshape(len(places), matrices, -1), *spans[1:3]))
            words = words[size:]
        size = len(places) * sampled[0] * sampled[1]
        its_samples = samples[:size].reshape(len(places), *sampled)
        samples = samples[size:]
        segments, experts, role, same_as, marks, sources = listed
        traits = tuple(segments), experts and tuple(experts), Role(role), same_as, Mark(marks), tuple(sources)
        for place, sample, *every in zip(places, its_samples, *by_sums, strict=True):
            sums = dict(zip(dtypes, every, strict=False))
            expert_groups = dict(zip(dtypes, every[len(dtypes) :], strict=False))
            entries[place] = Entry(tuple(shape), dtype, sums, sample, *traits, expert_groups or None)
    return {name: entries[place] for place, name in enumerate(names)}


def _all_sums(entry: Entry) -> list[Sums]:
    return [*entry.sums.values(), *(entry.expert_groups or {}).values()]


def _form(entry: Entry) -> tuple[Any, ...]:
    sizes = tuple(
        (len(rows), 2, rows.shape[1], columns.shape[1] - 1, segments.shape[1] - 1)
        for _, rows, columns, segments in _all_sums(entry)
    )
    traits = entry.segments, entry.experts, entry.role, entry.same_as, entry.marks, entry.sources
    return entry.shape, entry.dtype, traits, entry.sample.shape, tuple(entry.sums), sizes


def _words(alike: tuple[Sums, ...]) -> Array:
    """The columns and the segments add up to what the rows do, so the last of each is left out."""
    moments, rows, columns, segments = (np.concatenate(field) for field in zip(*alike, strict=True))
    return np.concatenate([moments, rows, columns[:, :-1], segments[:, :-1]], 1).ravel()


def _sums(words: Array, rows: int, columns: int) -> Iterator[Sums]:
    moments, by_row, by_column, by_segment = np.split(words, [2, 2 + rows, 2 + rows + columns], -1)
    total = by_row.sum(-1, keepdims=True)
    return map(Sums, moments, by_row, _completed(by_column, total), _completed(by_segment, total))


def _completed(runs: Array, total: Array) -> Array:
    return np.concatenate([runs, (total - runs.sum(-1, keepdims=True)) % MODULUS], -1)
