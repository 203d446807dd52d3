"""Judges the copies that an engine derives from its own weights, such as merged convolutions or a float32 router."""

import enum
from collections.abc import Sequence
from copy import copy as shallow_copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tim_plugin.guard.weights.entries import Entry, Mark, Role
from tim_plugin.guard.weights.history import crossing_chance, root_mean_square
from tim_plugin.guard.weights.received import MOVED_SAMPLES
from tim_plugin.guard.weights.sources import Parameters, Sources

# A copy whose formula is not known is stale once so many of its elements should have changed. None does with a chance
# of exp(-16).
_VISIBLE_ELEMENTS = 16


class Status(enum.Enum):
    """The members are ordered from worst to best."""

    STALE = enum.auto()
    # It is derived from its sources, and nothing shows whether it follows them.
    UNSURE = enum.auto()
    REORDERED = enum.auto()
    CURRENT = enum.auto()


class Copy(NamedTuple):
    status: Status
    sources: Sources
    # Of a stale one: the sync at which its sources had the values that it holds, if one is known.
    version: int | None = None
    # Whether it has held its sources' values as they are, one below the other.
    is_joined: bool = False


class _Seen(NamedTuple):
    checksum: int
    copy: Copy
    # Whether it has ever held its sources' values.
    is_proved: bool
    # Of a copy that is not proved: for each set of likely sources, their sample when it last changed.
    samples: dict[Sources, NDArray[np.float32]]


class CopyCheck:
    """An engine may refresh a copy in its next forward pass, so one that merely lags a sync behind is not yet stale."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, int], _Seen] = {}
        self._seen_earlier: dict[tuple[str, int], _Seen] = {}
        self._ranks: Sequence[Parameters] = ()
        self._earlier: Sequence[Parameters] = ()
        self._version: int | None = None
        self._earlier_version: int | None = None

    def copy(self) -> "CopyCheck":
        other = shallow_copy(self)
        other._seen = dict(self._seen)
        return other

    def begin(self, ranks: Sequence[Parameters], version: int) -> None:
        """Call it at each sync, before its tensors are judged.

        A version that is sent again replaces its first check, since the engine has had no forward pass in between.
        """
        if version == self._version and len(self._ranks) == len(ranks):
            self._seen = dict(self._seen_earlier)
        else:
            self._seen_earlier = dict(self._seen)
            self._earlier = self._ranks if len(self._ranks) == len(ranks) else ()
            self._earlier_version = self._version
        self._ranks = ranks
        self._version = version

    def __call__(self, name: str, rank: int, entry: Entry) -> Copy | None:
        """Returns None if nothing shows that it is a copy."""
        seen = self._seen.get((name, rank))
        if entry.sources:
            entry = replace(entry, sources=self._ranks[rank].first_names(entry.sources))
        now = self._current(name, rank, entry, seen) or self._behind(name, rank, entry, seen)
        now = now or self._guessed(name, rank, entry, seen)
        if now is None:
            return None
        self._seen[name, rank] = now
        return now.copy

    def _current(self, name: str, rank: int, entry: Entry, seen: _Seen | None) -> _Seen | None:
        if Mark.CURRENT in entry.marks:
            copy = Copy(Status.CURRENT, entry.sources, self._version)
        elif match := self._ranks[rank].find(name, entry, _known_sources(entry, seen)):
            status = Status.CURRENT if match.is_exact else Status.REORDERED
            copy = Copy(status, match.sources, self._version, match.is_exact)
        else:
            return None
        return _Seen(entry.checksum, copy, True, {})

    def _behind(self, name: str, rank: int, entry: Entry, seen: _Seen | None) -> _Seen | None:
        """This is for a tensor that once held its sources' values, and now does not."""
        sources = _known_sources(entry, seen)
        is_still = seen is not None and seen.checksum == entry.checksum
        version = seen.copy.version if seen and is_still else None
        if seen and seen.is_proved:
            is_joined = seen.copy.is_joined
        else:
            is_joined = Mark.JOINED in entry.marks
        if not is_still and self._earlier and (match := self._earlier[rank].find(name, entry, sources)):
            sources = match.sources
            version = self._earlier_version
            is_joined = match.is_exact
        elif not (seen and seen.is_proved) and not entry.marks & (Mark.COPIED | Mark.OUTDATED):
            return None
        if Mark.DERIVED in entry.marks or entry.is_blank:
            is_stale = True
        elif seen is None:  # a buffer is registered so as to be kept, and not built anew by each forward pass
            is_stale = entry.role == Role.BUFFER and Mark.UNCHANGED in entry.marks and Mark.MOVED not in entry.marks
        elif seen.copy.status in (Status.CURRENT, Status.REORDERED):  # one that has moved is being rebuilt
            is_stale = is_still and Mark.MOVED not in entry.marks
        else:
            is_stale = is_still
        status = Status.STALE if is_stale else Status.UNSURE
        return _Seen(entry.checksum, Copy(status, sources, version, is_joined), True, {})

    def _guessed(self, name: str, rank: int, entry: Entry, seen: _Seen | None) -> _Seen | None:
        """This is for a tensor that only its name ties to its sources.

        It is stale once all likely ones have moved far.
        """
        parameters = self._ranks[rank]
        is_declared = entry.sources and all(source in parameters.entries for source in entry.sources)
        if not (options := [entry.sources] if is_declared else parameters.guess(name, entry)):
            return None
        samples = {sources: _sample(parameters, sources) for sources in options}
        status = Status.UNSURE
        if seen and seen.checksum == entry.checksum and seen.samples.keys() == samples.keys():
            if all(_has_moved(seen.samples[sources], samples[sources], entry) for sources in options):
                status = Status.STALE
            samples = seen.samples
        return _Seen(entry.checksum, Copy(status, options[0]), False, samples)


def _known_sources(entry: Entry, seen: _Seen | None) -> Sources:
    return seen.copy.sources if seen and seen.is_proved else entry.sources


def _sample(parameters: Parameters, sources: Sources) -> NDArray[np.float32]:
    return np.concatenate([parameters.entries[source].sample.ravel() for source in sources])


def _has_moved(then: NDArray[np.float32], now: NDArray[np.float32], copy: Entry) -> bool:
    """Returns whether the copy's own rounding could not have hidden it.

    A copy of whole numbers is taken to have 4 bits.
    """
    if then.shape != now.shape or (then != now).sum() < MOVED_SAMPLES:
        return False
    spacing = root_mean_square(then, now)
    if (dtype := copy.torch_dtype).is_floating_point and dtype.itemsize > 1:
        offset = float(np.nan_to_num(np.abs(copy.sample), posinf=0).max(initial=0))
        spacing = torch.finfo(dtype).eps * (spacing + offset)
    elif dtype.is_floating_point:
        spacing *= torch.finfo(dtype).eps
    return crossing_chance(then, now, spacing) * copy.size >= _VISIBLE_ELEMENTS
