"""One pass over a capture of any size: totals, profiles, defects, and a sample of rows to look at closely."""

import heapq
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from tim_plugin.data.accumulator import Sums, merge
from tim_plugin.data.batch import Batch
from tim_plugin.data.diagnoses import LiveDiagnosis
from tim_plugin.data.findings import Incident, Side
from tim_plugin.data.image_check import ImageDifference
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor.causes import all_causes
from tim_plugin.doctor.kl_stats import KLStats
from tim_plugin.doctor.rows import Array, Row
from tim_plugin.doctor.table import Means, Table
from tim_plugin.doctor.trend import StepKL
from tim_plugin.step import metrics

_BLOCK_BYTES = 8 << 20
_SAMPLE_BYTES = 64 << 20
_WORST_BYTES = 32 << 20

# Later turns are too few to profile apart.
_WORST_ROWS = 64
_LAST_TURN = 15

_IMAGE_DIFFERENCES = 4096
_USUAL_ROWS = 128  # enough for a median
PROBABILITY_EDGES = (1e-4, 1e-3, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99)


class Profile:
    """Token counts and sums for each value of one key."""

    def __init__(self) -> None:
        self._sums: dict[int, Array] = defaultdict(lambda: np.zeros(3))

    def add(self, keys: Array, table: Table, labels: Sequence[int] | None = None) -> None:
        """`keys` are small and not negative. They index `labels`, if given."""
        sums = np.stack([np.bincount(keys, weights) for weights in (None, table.k3, table.gap)], 1)
        for key in np.flatnonzero(sums[:, 0]).tolist():
            self._sums[labels[key] if labels else key] += sums[key]

    def means(self) -> Means:
        """Returns the means in the keys' order."""
        return {key: (int(n), k3 / n, gap / n) for key, (n, k3, gap) in sorted(self._sums.items())}


class StepProfile(Profile):
    """A profile of steps, which also knows how k3 is spread within each."""

    def __init__(self) -> None:
        super().__init__()
        self._parts: dict[int, tuple[KLStats, float]] = {}  # all tokens but the worst, and its k3
        self._uncertainty: dict[int, float] = defaultdict(float)

    def add(self, keys: Array, table: Table, labels: Sequence[int] | None = None) -> None:
        super().add(keys, table, labels)
        order = keys.argsort(kind="stable")
        present, starts = np.unique(keys[order], return_index=True)
        uncertainty = np.bincount(keys, table.uncertainty)
        for key, k3 in zip(present.tolist(), np.split(table.k3[order], starts)[1:], strict=True):
            step = labels[key] if labels else key
            parts = []
            if step in self._parts:
                earlier, worst = self._parts[step]
                parts.append(earlier)
                k3 = np.append(k3, worst)
            self._parts[step] = KLStats.pooled([*parts, KLStats.of(k3)]), k3.max()
            self._uncertainty[step] += uncertainty[key]

    def levels(self) -> dict[int, StepKL]:
        kls = {step: self._parts[step][0] for step in sorted(self._parts)}
        return {step: StepKL(kl, self._uncertainty[step] / (kl.tokens + 1)) for step, kl in kls.items()}


@dataclass
class Defects:
    """The tokens on one side whose log-probs are not log-probs, and where the first is. `gap` is their sum of |d|."""

    row: Row
    position: int
    tokens: int = 0
    rows: int = 0
    gap: float = 0.0


class _Highest:
    """The rows of highest priority that fit in some memory."""

    def __init__(self, size: int, count: float = math.inf) -> None:
        self._room = size
        self._count = count
        self._floor = -math.inf
        self._heap: list[tuple[float, int, Row]] = []
        self._order = itertools.count()

    def offer(self, priority: float, row: Row) -> None:
        if priority > self._floor:
            heapq.heappush(self._heap, (priority, next(self._order), row))
            self._room -= _size(row) + sum(ids.nbytes for ids in row.neighbours)
            while len(self._heap) > 1 and (self._room < 0 or len(self._heap) > self._count):
                self._floor, _, row = heapq.heappop(self._heap)
                self._room += _size(row) + sum(ids.nbytes for ids in row.neighbours)

    def rows(self) -> list[Row]:
        return [row for _, _, row in sorted(self._heap, reverse=True)]


@dataclass
class CaptureStats:
    """`sample` is uniform and in random order; `worst` is worst first. Profiles are keyed as `_add` shows.

    `by_step` and `worst` leave out tokens with a defect, and those whose weights are declared to lag.
    `diagnoses`, `incidents`, `image_differences` and the paths of `records` are those that rows carry. The sync before
    each of `unverified_steps` proved nothing.
    """

    rows: int = 0
    sampled: int = 0
    gap: float = 0.0
    sums: Sums = field(default_factory=dict)
    defects: dict[tuple[str, Side], Defects] = field(default_factory=dict)
    steps: set[int] = field(default_factory=set)
    by_step: StepProfile = field(default_factory=StepProfile)
    by_position: Profile = field(default_factory=Profile)
    by_probability: Profile = field(default_factory=Profile)
    by_turn: Profile = field(default_factory=Profile)
    # For each trainer version, the least lag of any token.
    least_lag: dict[int, int] = field(default_factory=dict)
    sample: list[Row] = field(default_factory=list)
    worst: list[Row] = field(default_factory=list)
    broken: list[Row] = field(default_factory=list)
    diagnoses: list[LiveDiagnosis] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    unverified_steps: set[int] = field(default_factory=set)
    records: set[str] = field(default_factory=set)
    image_differences: list[tuple[str, ImageDifference]] = field(default_factory=list)
    _last_sound: Table | None = None

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "CaptureStats":
        stats = cls()
        lottery = random.Random(0)
        sample = _Highest(_SAMPLE_BYTES)
        worst = _Highest(_WORST_BYTES, _WORST_ROWS)
        for block in blocks(rows):
            current = stats._add(Table.of(block))
            # Between a sum and a mean, so that neither the longest rows nor the shortest always lead.
            badness = current.row_sums(current.gap) / np.sqrt(current.row_sums() + 1)
            for row, priority in zip(block, badness.tolist(), strict=True):
                sample.offer(lottery.random(), row)
                worst.offer(priority, row)
                stats.note_attachments(row)
        stats.sample = sample.rows()
        stats.worst = worst.rows()
        if stats.worst:
            worst_tokens, usual = map(_current, map(stats.sound_tokens, (stats.worst, stats.sample[:_USUAL_ROWS])))
            is_odd = worst_tokens.odd_rows(np.nan_to_num(usual.level(usual.finite), nan=np.inf))
            broken = set(itertools.compress(worst_tokens.rows, worst_tokens.broken_rows | is_odd))
            stats.broken = [row for row in stats.worst if row in broken]
        return stats

    def note_attachments(self, row: Row) -> None:
        """Notes what the guard has stored with a row."""
        if row.diagnosis and row.diagnosis not in self.diagnoses:
            self.diagnoses.append(row.diagnosis)
        if row.sync_verified == 0:
            self.unverified_steps.add(row.step_key)
        if row.image_difference and len(self.image_differences) < _IMAGE_DIFFERENCES:
            self.image_differences.append((row.where, row.image_difference))
        if row.record:
            self.records.add(row.record)
        if row.sync_fault:
            fault = Incident(row.sync_fault, row.step_key, row.step_key)
        else:
            fault = None
        for incident in filter(None, (row.incident, fault)):
            if incident not in self.incidents[-2:]:
                self.incidents.append(incident)

    @property
    def info(self) -> RunInfo:
        return self.sample[0].info if self.sample else RunInfo()

    def sound_tokens(self, rows: Sequence[Row]) -> Table:
        """Does what the function does, perhaps in another order: a small batch is one block, whose table is at hand."""
        if self._last_sound is not None and set(rows) == set(self._last_sound.rows):
            return self._last_sound
        return sound_tokens(rows)

    @property
    def metrics(self) -> dict[str, float]:
        return metrics.report(self.sums)

    @property
    def lagging(self) -> int:
        """Returns how many tokens are declared to come from older weights."""
        return int(self.sums.get("tokens", 0) - self.sums.get("on_policy_tokens", 0))

    @property
    def is_compared(self) -> bool:
        """Returns whether any row has both sides' log-probs."""
        return bool(self.sums.get("sampled"))

    def _add(self, table: Table) -> Table:
        rows = table.rows
        self.rows = self.rows + len(rows)
        self.sampled = self.sampled + len(table)
        sound = table.finite.copy()
        for cause, side, tokens in defects(table):
            if tokens.any():
                sound &= ~tokens
                self._count(cause, side, table.where(tokens))
        self._note_lag(table)
        self._accumulator(table.where(table.spread([row.trainer is not None for row in rows])))
        finite = table.where(table.finite)
        self.gap += float(finite.gap.sum())
        self.by_position.add(np.log2(finite.position + 1).astype(int), finite)
        self.by_probability.add(np.searchsorted(np.log(PROBABILITY_EDGES), finite.rollout), finite)
        self.by_turn.add(finite.turn.clip(max=_LAST_TURN), finite)
        self._last_sound = table.where(sound)
        current = _current(self._last_sound)
        steps, index = np.unique([row.step_key for row in rows], return_inverse=True)
        self.steps.update(steps.tolist())
        self.by_step.add(current.spread(index), current, steps.tolist())
        return current

    def _count(self, cause: str, side: Side, found: Table) -> None:
        total = self.defects.setdefault((cause, side), Defects(found.rows[found.row[0]], found.position[0]))
        total.tokens += len(found)
        total.rows += int(np.count_nonzero(found.row_sums()))
        total.gap += float(found.where(found.finite).gap.sum())

    def _note_lag(self, table: Table) -> None:
        least = np.minimum.reduceat(table.lag, np.flatnonzero(np.diff(table.row, prepend=-1)))
        for row, lag in zip(table.rows, least.tolist(), strict=True):
            if row.lag is not None and row.trainer_version is not None:
                self.least_lag[row.trainer_version] = int(min(lag, self.least_lag.get(row.trainer_version, lag)))

    def _accumulator(self, table: Table) -> None:
        if not len(table):
            return
        rollout, trainer, current = (torch.from_numpy(a)[None] for a in (table.rollout, table.trainer, table.lag == 0))
        batch = Batch(rollout_log_probs=rollout, old_log_probs=trainer, mask=torch.ones_like(current))
        metrics.tally_mismatch(batch, current)
        sums = batch.accumulator.read()
        finite = table.where(table.finite)
        advantages = np.nan_to_num(finite.spread([row.advantage for row in table.rows]))
        if advantages.any():  # θ is old at the start of an update, so r_ppo is 1 and all of C is the mismatch's
            contribution = -np.expm1(finite.d) * advantages
            sums |= {"shift": contribution.sum(), "abs_shift": np.abs(contribution).sum()}
            for sign, tokens in (("positive", advantages > 0), ("negative", advantages < 0)):
                sums |= {sign: tokens.sum(), f"contribution_total_{sign}": contribution[tokens].sum()}
        self.sums = merge([self.sums, sums])


def defects(table: Table) -> Iterator[tuple[str, Side, Array]]:
    """Yields each cause and side, and the tokens that have that defect."""
    has_trainer = table.spread([row.trainer is not None for row in table.rows])
    swapped = replace(table, rollout=table.trainer, trainer=table.rollout)
    for name, cause in all_causes().items():
        if cause.defect:
            yield name, "engine", cause.defect.mark(table)
            yield name, "trainer", cause.defect.mark(swapped) & has_trainer


def sound_tokens(rows: Sequence[Row]) -> Table:
    """Returns the tokens that have a real log-prob on both sides."""
    table = Table.of(rows)
    return table.where(table.finite & ~np.any([tokens for _, _, tokens in defects(table)], axis=0))


def current_tokens(rows: Sequence[Row]) -> Table:
    """Returns the sound tokens that are not declared to come from older weights."""
    return _current(sound_tokens(rows))


def _current(table: Table) -> Table:
    return table.where(table.lag == 0)


def blocks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    block = []
    size = 0
    for row in rows:
        block.append(row)
        if (size := size + _size(row)) >= _BLOCK_BYTES:
            yield block
            block = []
            size = 0
    if block:
        yield block


def _size(row: Row) -> int:
    routes = len(row.routes) if isinstance(row.routes, str) else 0
    return 1024 + 32 * len(row.mask) + routes + sum(map(len, row.image_files))
