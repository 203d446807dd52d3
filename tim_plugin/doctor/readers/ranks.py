"""Joins the files that each rank of Miles, or of slime before its format 2, writes for one step.

Every rank has the whole token ids and masks of its data-parallel shard. Tensor-parallel ranks hold copies, only the
last pipeline stage has the trainer's log-probs, and context-parallel ranks each hold a part of every log-prob list.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tim_plugin.doctor.readers import pickles, samples
from tim_plugin.doctor.readers.errors import NoRowsError
from tim_plugin.doctor.readers.json_lines import Entry
from tim_plugin.doctor.readers.samples import SLIME
from tim_plugin.doctor.rows import Array
from tim_plugin.errors import TimError

_SPLIT = ("rollout_log_probs", "log_probs", "advantages")


@dataclass(frozen=True)
class _Lengths:
    """Holds the lengths of one sample. `padded` is the length that context parallelism splits."""

    total: int
    response: int
    padded: int

    def held_by(self, cp_rank: int, cp_size: int) -> Array:
        """Returns a rank's indices into the response.

        The sequence is cut into 2 · cp_size chunks, of which rank r has the r-th from each end. A log-prob lies with
        the position that predicts it, one before its token.
        """
        chunk_size = max(-(-self.padded // (2 * cp_size)), 1)
        chunk = np.arange(self.total - self.response - 1, self.total - 1) // chunk_size
        owner = np.minimum(chunk, 2 * cp_size - 1 - chunk).clip(min=0)
        return np.flatnonzero(owner == cp_rank)


@dataclass(frozen=True)
class _RankFile:
    """What is kept of a file while the others of its step are looked at. `shard` is a hash of its samples."""

    path: Path
    rank: int
    cp_rank: int | None
    cp_size: int | None
    shard: bytes
    lengths: list[_Lengths]
    widths: list[int]
    columns: frozenset[str]

    def fits(self, cp_rank: int, cp_size: int) -> bool:
        pairs = zip(self.lengths, self.widths, strict=True)
        return all(len(lengths.held_by(cp_rank, cp_size)) == width for lengths, width in pairs)


def read(paths: Sequence[Path], notes: list[str]) -> Iterator[Entry]:
    """Yields the samples of one step, once each. A shard that lacks a part is left out, with a note."""
    shards: dict[bytes, list[_RankFile]] = defaultdict(list)
    files = [_describe(path, _load(path)) for path in paths]
    for file in sorted(files, key=lambda file: file.rank):
        shards[file.shard].append(file)
    for shard in shards.values():
        try:
            parts = _parts(shard)
        except NoRowsError as error:
            notes.append(f"{error}. Its {len(shard[0].lengths)} samples were left out.")
        else:
            yield from _join(parts, [_load(part.path) for part in parts])


def read_alone(path: Path, dump: dict[str, Any]) -> Iterator[Entry]:
    """Returns the samples of one rank's file, which has to hold them whole."""
    return _join(_parts([_describe(path, dump)]), [dump])


def _load(path: Path) -> dict[str, Any]:
    with samples.reading(path), path.open("rb") as file:
        return pickles.load(file)


def _describe(path: Path, dump: dict[str, Any]) -> _RankFile:
    with samples.reading(path):
        data = dump.get("rollout_data") if isinstance(dump, dict) else None
        if not isinstance(data, dict):
            raise NoRowsError(f"{path} is a pickle, but not a train dump of slime or Miles")
        columns = {name: data.get(name) for name in SLIME.values()}
        # Two samples can have the same tokens, so their indices count too.
        indices = pickles.plain(data.get("sample_indices"))
        shard = hashlib.sha256(repr(indices).encode())
        padded = pickles.plain(data.get("max_seq_lens"))
        lengths = []
        widths = []
        for index, sample in enumerate(samples.by_row(columns, SLIME, path)):
            where = f"{path}, sample {index + 1}"
            tokens = samples.required(sample, "tokens", where)
            mask = samples.required(sample, "loss_masks", where)
            shard.update(tokens.tobytes() + b"|")
            lengths.append(_Lengths(len(tokens), len(mask), padded[index] if padded else len(tokens)))
            widths.append(len(samples.required(sample, "rollout_log_probs", where)))
        return _RankFile(
            path=path,
            rank=int(dump.get("rank", 0)),
            cp_rank=dump.get("cp_rank"),
            cp_size=dump.get("cp_size"),
            shard=shard.digest(),
            lengths=lengths,
            widths=widths,
            columns=frozenset(name for name, values in columns.items() if values is not None),
        )


def _parts(shard: list[_RankFile]) -> list[_RankFile]:
    """There is one file for each context-parallel rank, in their order, and from the last pipeline stage if that is
    there.
    """
    cp_size, cp_ranks = _layout(shard)
    columns = max((file.columns for file in shard), key=len)
    parts: dict[int | None, _RankFile] = {}
    for file, cp_rank in zip(shard, cp_ranks, strict=True):
        if file.columns == columns:
            parts.setdefault(cp_rank, file)
    for cp_rank in range(cp_size):
        if cp_rank not in parts:
            raise NoRowsError(
                f"{shard[0].path} is one of {cp_size} context-parallel parts, and that of cp_rank {cp_rank} is "
                "missing. Pass a folder with every rank's file"
            )
    return [parts[cp_rank] for cp_rank in range(cp_size)]


def _layout(shard: list[_RankFile]) -> tuple[int, list[int | None]]:
    """Returns the context-parallel size, and each file's rank in it."""
    if shard[0].cp_size:
        return shard[0].cp_size, [file.cp_rank for file in shard]
    # Older files do not say. Megatron numbers tensor-parallel ranks first, and context-parallel ones next.
    for cp_size, tp_size in itertools.product(range(1, len(shard) + 1), repeat=2):
        if len(shard) % (cp_size * tp_size) == 0:
            cp_ranks = [index // tp_size % cp_size for index in range(len(shard))]
            if all(file.fits(cp_rank, cp_size) for file, cp_rank in zip(shard, cp_ranks, strict=True)):
                return cp_size, list(cp_ranks)
    raise NoRowsError(
        f"{shard[0].path}: rollout_log_probs does not cover the responses, and no context-parallel layout of the "
        f"{len(shard)} file(s) with these samples does. Pass a folder with every rank's file"
    )


def _join(parts: list[_RankFile], dumps: list[dict[str, Any]]) -> Iterator[Entry]:
    first = parts[0]
    with samples.reading(first.path):
        step = pickles.plain(dumps[0].get("rollout_id"))
        for index, lengths in enumerate(first.lengths):
            held = [{name: dump["rollout_data"][name][index] for name in first.columns} for dump in dumps]
            sample = held[0]
            if len(parts) > 1:
                places = [f"{part.path}, sample {index + 1}" for part in parts]
                sample = sample | {name: _whole(name, held, places, lengths) for name in _SPLIT if name in sample}
            where = f"{first.path}, sample {index + 1}"
            yield samples.record(sample, SLIME, where) | {"step": step}, where, SLIME


def _whole(name: str, held: list[dict[str, object]], places: list[str], lengths: _Lengths) -> Array:
    whole = np.full(lengths.response, np.nan)
    for cp_rank, (sample, where) in enumerate(zip(held, places, strict=True)):
        values = samples.required(sample, name, where)
        indices = lengths.held_by(cp_rank, len(held))
        if len(values) != len(indices):
            raise TimError(
                f"{where}: {name} has {len(values)} entries, where cp_rank {cp_rank} of {len(held)} holds "
                f"{len(indices)} of a response of {lengths.response}"
            )
        whole[indices] = values
    return whole
