"""Finds the parameters of one rank from which a buffer or a plain attribute was copied: by value, or else by name."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tim_plugin.guard.weights.entries import Entry, Role
from tim_plugin.guard.weights.layouts import LayoutRules, Outcome, compare
from tim_plugin.guard.weights.names import across_layers, is_constant
from tim_plugin.guard.weights.splits import Matrix
from tim_plugin.guard.weights.sums import MODULUS

Sources = tuple[str, ...]
# Copies of up to so many parameters are looked for, among so many neighbours.
_MOST_SOURCES = 4
_MOST_NEIGHBOURS = 24
_COPY_WORDS = {
    *("merged", "fused", "combined", "packed", "stacked", "cat", "concat", "cached", "copy", "local", "padded"),
    *("fp", "bf", "f", "float", "half", "t", "transposed", "contiguous", "dequant", "dequantized"),
}
# A snapshot is meant to stand still, and a mask or a table may have a weight's shape.
_OTHER_WORDS = {
    *("init", "initial", "orig", "original", "old", "prev", "previous", "last", "ref", "reference", "ema", "backup"),
    *("frozen", "fixed", "dummy", "mask", "table", "index", "indices", "topk", "scale", "noise"),
}
_SYNONYMS = {"w": "weight", "weights": "weight", "b": "bias", "biases": "bias"}


class SourceMatch(NamedTuple):
    sources: Sources
    # Whether it has their values in order, one below the other. Otherwise it has them in some other order.
    is_exact: bool


def may_be_copy(name: str, entry: Entry) -> bool:
    if entry.role == Role.PARAMETER or entry.size <= 1 or is_constant(name):
        return False
    words = _words(_own_name(name))
    return not words & _OTHER_WORDS and (entry.torch_dtype.is_floating_point or "weight" in words)


class Parameters:
    """Holds the parameters of one rank at one time."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries

    @functools.cached_property
    def _by_module(self) -> dict[str, list[str]]:
        """Returns each module's parameters, with those of all modules below it.

        One with several names has its first.
        """
        found: dict[str, dict[str, None]] = defaultdict(dict)
        for name, entry in self.entries.items():
            if entry.role == Role.PARAMETER and entry.size:
                for path in _paths_above(name):
                    found[path][entry.same_as or name] = None
        return {path: list(names) for path, names in found.items()}

    def are_under(self, name: str) -> bool:
        """Returns whether the module that holds `name` has parameters, at any depth."""
        return name.rpartition(".")[0] in self._by_module

    def first_names(self, sources: Sources) -> Sources:
        """A parameter that two modules share is checked under the first of its names."""
        return tuple((name in self.entries and self.entries[name].same_as) or name for name in sources)

    def find(self, name: str, entry: Entry, likely: Sources = ()) -> SourceMatch | None:
        """Returns the parameters whose values `entry` holds. `likely` are tried first."""
        others: Iterable[tuple[str, ...]] = ()
        if not entry.is_uniform:
            others = itertools.chain(self._fitting(name, entry), self._smaller(name, entry))
        for sources in itertools.chain([likely] if likely else [], others):
            parts = [self.entries[source] for source in sources if source in self.entries]
            if len(parts) == len(sources) and sum(part.checksum for part in parts) % MODULUS == entry.checksum:
                return self._in_order(sources, entry)
        return None

    def guess(self, name: str, entry: Entry) -> list[Sources]:
        """Returns the equally likely sources of a tensor whose name says that it is derived.

        Its size alone says nothing.
        """
        words = _words(_own_name(name))
        says_copy = bool(words & _COPY_WORDS)
        options = list(self._fitting(name, entry))
        if options and not entry.is_uniform:
            if not says_copy:
                options = [sources for sources in options if self._is_named_after(name, entry, sources)]
            return _most_alike(name, options)
        # For a slice, a padded copy or a single value, its name has to spell nothing but its source.
        if not says_copy or words <= _COPY_WORDS:
            return []
        options = options or [(source,) for source in self._neighbours(name)]
        return [sources for sources in options if _spells(words - _COPY_WORDS, _source_words(name, sources))]

    def _is_named_after(self, name: str, entry: Entry, sources: Sources) -> bool:
        words = _words(_own_name(name))
        known = _source_words(name, sources)
        has_its_shape = len(sources) == 1 and sorted(self.entries[sources[0]].shape) == sorted(entry.shape)
        return bool(words & known) and (has_its_shape or _spells(words, known))

    def _neighbours(self, name: str) -> list[str]:
        """Returns the parameters of the nearest module above `name` that has any, and those of its parent if they are
        few.
        """
        nearest, *further = [self._by_module[path] for path in _paths_above(name) if path in self._by_module] or [[]]
        wider = next((names for names in further if len(names) > len(nearest)), [])
        if len(wider) <= _MOST_NEIGHBOURS:
            return list(dict.fromkeys([*nearest, *wider]))
        return nearest

    def _fitting(self, name: str, entry: Entry) -> Iterator[Sources]:
        """Yields the sets of neighbours that have as many elements as `entry`."""
        neighbours = self._neighbours(name)
        if len(neighbours) <= _MOST_NEIGHBOURS:
            sizes = tuple(self.entries[source].size for source in neighbours)
            yield from (tuple(neighbours[place] for place in places) for places in _subsets(sizes, entry.size))
            return
        # In a model or a stack of layers: one parameter, or the same one of every layer.
        alike = defaultdict(list)
        for source in neighbours:
            alike[across_layers(source)].append(source)
        for sources in (*((source,) for source in neighbours), *alike.values()):
            if sum(self.entries[source].size for source in sources) == entry.size:
                yield tuple(sources)

    def _smaller(self, name: str, entry: Entry) -> Iterator[Sources]:
        """This is for a copy that is padded with zeros."""
        neighbours = self._neighbours(name)[:_MOST_NEIGHBOURS]
        yield from ((source,) for source in neighbours if entry.size / 2 <= self.entries[source].size < entry.size)

    def _in_order(self, sources: Sources, entry: Entry) -> SourceMatch:
        if all(len(self.entries[source].sample) == len(entry.sample) for source in sources):
            for order in itertools.permutations(sources) if len(sources) <= _MOST_SOURCES else [sources]:
                parts = [_matrix(self.entries[source]) for source in order]
                if compare(parts, [_matrix(entry)], LayoutRules()).outcome == Outcome.EQUAL:
                    return SourceMatch(order, True)
        return SourceMatch(sources, False)


def _matrix(entry: Entry) -> Matrix:
    return Matrix(entry.shape, entry.own, entry.segments)


@functools.lru_cache(1024)
def _subsets(sizes: tuple[int, ...], total: int) -> list[tuple[int, ...]]:
    places = [place for place, size in enumerate(sizes) if size <= total]
    subsets = (subset for count in range(1, _MOST_SOURCES + 1) for subset in itertools.combinations(places, count))
    return [subset for subset in subsets if sum(sizes[place] for place in subset) == total]


def _most_alike(name: str, options: list[Sources]) -> list[Sources]:
    """Returns those whose names share the most words with `name`, counting what all of a set's members share."""
    words = _words(_own_name(name))
    scores = [min(len(words & _source_words(name, (source,))) for source in sources) for sources in options]
    best = max(scores, default=0)
    return [sources for sources, score in zip(options, scores, strict=True) if score == best]


def _spells(words: frozenset[str], known: set[str]) -> bool:
    """Returns whether each word is known, or is several known ones, as qkv is."""
    pattern = re.compile(f"({'|'.join(known)})+")
    return all(pattern.fullmatch(word) for word in words)


def _paths_above(name: str) -> list[str]:
    """The nearest comes first, and the model itself last."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) - 1, -1, -1)]


def _own_name(name: str) -> str:
    """Returns the name without its place in a list."""
    return re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2]


def _source_words(name: str, sources: Sources) -> set[str]:
    """Returns the words of each source's own name and of the modules above it, up to the first that it shares with
    `name`.
    """
    words: set[str] = set()
    for source in sources:
        shared = next(path for path in _paths_above(source) if not path or name.startswith(f"{path}."))
        words |= _words(source.removeprefix(shared))
    return words


@functools.lru_cache(4096)
def _words(name: str) -> frozenset[str]:
    """`conv1d` gives conv, and `fp32` gives fp."""
    words = re.findall(r"(?<![a-z\d])[a-z]+", name.lower())
    return frozenset(_SYNONYMS.get(word, word) for word in words)
