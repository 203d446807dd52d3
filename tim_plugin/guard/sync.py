"""Compares what a weight sync sent with what an engine then holds."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tim_plugin.data.findings import Finding
from tim_plugin.doctor.hypotheses import stale_weights
from tim_plugin.guard.checksums import ADAPTER, MODULUS, Checksums

# Besides the first, this many syncs are remembered, to say which version an engine went back to.
_HISTORY = 8
# Rounding to a few bits can swallow a small update of some groups of tensors, but not of this many.
_QUANTIZED_GROUPS = 8
_FIX_WRONG = (
    "The engine's loader put other values there than it was sent. Check how it maps these names, the order of "
    "experts, and what it does to weights after loading or on waking from sleep."
)
_FIX_BUFFER = (
    "The engine lost or changed a buffer that the trainer does not send, as can happen when it frees memory to "
    "sleep. Try actor_rollout_ref.rollout.free_cache_engine=false, and check how the engine restores its buffers."
)


@dataclass
class EngineRecord:
    """One engine over the syncs of a run.

    Tensors are compared in groups: under one name if both sides have it, and else under the nearest module that both
    have, as q, k and v are with a fused projection. A group is compared by value where the engine holds the numbers
    that were sent. Elsewhere, as in quantised or padded layers, it has to change whenever they do.
    """

    name: str
    is_quantized: bool = False
    # The share of the elements sent whose values the last check confirmed.
    verified: float = 0.0
    _matched: set[str] = field(default_factory=set)
    _history: list[tuple[int | None, dict[str, tuple[int, int]]]] = field(default_factory=list)
    _buffers: dict[str, int] = field(default_factory=dict)

    def check(self, sent: Checksums, held: Checksums, version: int | None) -> list[Finding]:
        """`sent` has the latest of every tensor that any sync has sent."""
        own = {name: total for name, (total, _, is_buffer) in held.items() if is_buffer and name not in sent}
        groups = _groups(tuple(sent), tuple(name for name in held if name not in own))
        totals, sizes, wrong, followed = {}, {}, [], []
        for group, sides in groups.items():
            ours, theirs = ([side[name] for name in names] for side, names in zip((sent, held), sides, strict=True))
            totals[group] = sum(each[0] for each in ours) % MODULUS, sum(each[0] for each in theirs) % MODULUS
            sizes[group] = sum(each[1] for each in ours)
            is_plain = not self.is_quantized and not group.startswith(ADAPTER)  # engines scale an adapter
            if totals[group][0] == totals[group][1]:
                self._matched.update([group] if totals[group][0] else [])  # zeros match in any form
            elif group in self._matched or (is_plain and sizes[group] == sum(each[1] for each in theirs)):
                wrong.append(group)
            else:
                followed.append(group)
        # A tied head is sent beside the embedding that it is, and counts once.
        grouped = {sent[name] for names, _ in groups.values() for name in names}
        everything = max(sum(sizes.values()) + sum(each[1] for each in sent.values() if each not in grouped), 1)
        self.verified = sum(sizes[group] for group, (ours, theirs) in totals.items() if ours == theirs) / everything

        stale = {group: when for group in wrong + followed if (when := self._earlier(group, *totals[group]))}
        if self.is_quantized and not (len(followed) >= _QUANTIZED_GROUPS and stale.keys() >= set(followed)):
            stale = {group: when for group, when in stale.items() if group in wrong or group.startswith(ADAPTER)}
        wrong = [group for group in wrong if group not in stale]
        changed = [name for name, total in own.items() if self._buffers.setdefault(name, total) != total]
        self._history.append((version, totals))
        del self._history[1:-_HISTORY]

        def share(names: list[str]) -> float:
            return sum(sizes[name] for name in names) / everything

        findings, after = [], f"After the sync of version {version}, {self.name}"
        if any(name.startswith(ADAPTER) for name in sent) and not any(name.startswith(ADAPTER) for name in held):
            evidence = f"{after} holds no LoRA adapter, so it samples from the base model."
            findings.append(Finding(stale_weights.CAUSE, "engine", 1, evidence, stale_weights.FIX, True))
        if stale:
            [(likeliest, _)] = Counter(each for versions in stale.values() for each in versions).most_common(1)
            evidence = f"{after} still holds version {likeliest} of {_listed(list(stale))}."
            findings.append(
                Finding(stale_weights.CAUSE, "engine", share(list(stale)), evidence, stale_weights.FIX, True)
            )
        if wrong:
            origins = {ours: group for group, (ours, _) in totals.items() if ours}
            origin = origins.get(totals[wrong[0]][1])
            swap = f" {wrong[0]} holds what was sent for {origin}." if origin else ""
            evidence = f"{after} holds other values than were sent in {_listed(wrong)}.{swap}"
            findings.append(Finding("wrong_weights", "engine", share(wrong), evidence, _FIX_WRONG, True))
        if changed:
            evidence = f"{after} has other values than at first in the buffer {_listed(changed)}."
            findings.append(Finding("wrong_weights", "engine", 0, evidence, _FIX_BUFFER, True))
        return findings

    def _earlier(self, group: str, sent: int, held: int) -> list[int | None]:
        """The versions at which the engine held what it does now, though the trainer had other values then."""
        return [when for when, old in self._history if group in old and old[group][1] == held and old[group][0] != sent]


@functools.lru_cache(4)
def _groups(sent: tuple[str, ...], held: tuple[str, ...]) -> dict[str, tuple[list[str], list[str]]]:
    """Each group's names on the two sides. Tensors with no counterpart, such as a tied head, are in none."""
    shared = {path for name in sent for path in _paths(name)} & {path for name in held for path in _paths(name)}
    groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((sent, held)):
        for name in names:
            if group := next((path for path in _paths(name) if path in shared), None):
                groups[group][side].append(name)
    return {group: sides for group, sides in groups.items() if all(sides)}


def _paths(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
