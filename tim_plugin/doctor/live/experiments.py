"""Runs a few rows of a batch through both sides again, in the ways that tell causes apart."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tim_plugin.data.diagnoses import Location, Phase
from tim_plugin.doctor.live.sides import EngineAnswer, EngineSide, Job, Line, Scores, TraceRequest, TrainerSide
from tim_plugin.doctor.locate.compare import Errors, judge, rounding
from tim_plugin.doctor.locate.sites import FINAL
from tim_plugin.doctor.locate.traces import Trace
from tim_plugin.doctor.rescore.scorer import around_onsets, token_budget
from tim_plugin.doctor.rows import Array, Row
from tim_plugin.doctor.table import Table, is_finite
from tim_plugin.errors import BrokenJobError, TimError, describe
from tim_plugin.hf.settings import Settings

# What one row's trace may hold, beyond the tokens that are examined.
_TRACE_BYTES = 32 << 20
# Whole traces are taken of the first rows, until they hold this many positions or twice those bytes.
_TRACED_POSITIONS = 256
_DECODED = 48
# Between two boundaries lie many roundings, which each framework makes in other places.
_FUSED = 2
_LEAST_SECONDS = 1e-3
_LAST_NORM = f"{FINAL}/out"
_MLP_INPUT = "mlp/in"


@dataclass(frozen=True)
class Case:
    """Some `rows` of a step, worst first, with what is known of the run.

    `declared` are the settings in the checkpoint. `k3` is the whole batch's, and `current_k3` that of its tokens from
    the trainer's weights, whose mean |d| is `current_gap`.
    `routes` are those that the run replays. `dtypes` are the engine's and the trainer's.
    """

    rows: Sequence[Row]
    declared: Settings
    dtypes: tuple[torch.dtype, torch.dtype]
    routes: Mapping[Row, Tensor] | None = None
    replays_sets: bool = False
    max_length: int = 8192
    k3: float | None = None
    current_k3: float | None = None
    current_gap: float | None = None


class Experiments:
    """`columns` holds, by name, one log-prob for each of `table`'s tokens. Those that could not be had are missing.

    prefill     the engine's, scoring each row in one pass
    alone       the trainer's, of each row by itself, with its own routes
    batch       of all rows together; `again` repeats that, and `training` does so with dropout, as in an update
    shaken      alone, under noise as large as rounding
    replayed    alone, with the recorded routes

    All are at the engine's `temperature`. `hidden` holds the last norm's outputs for those tokens, by the same names.
    """

    def __init__(self, case: Case, engine: EngineSide, trainer: TrainerSide, seconds: float) -> None:
        self.case = case
        self._engine = engine
        self._trainer = trainer
        self._deadline = time.monotonic() + seconds
        self.temperature = engine.temperature
        self.columns: dict[str, Array] = {}
        self.hidden: dict[str, Tensor] = {}
        self.settings: dict[str, Settings] = {}
        self.untested: list[str] = []
        self.location: Location | None = None
        self.decoded: tuple[Array, Array] | None = None  # new tokens' log-probs: as decoded, and by prefill
        self._has_failed = False
        self._answers: list[EngineAnswer] = []
        self._decoding: EngineAnswer | None = None
        self._size = rounding(case.dtypes)
        self.table = _examined(case)
        self.lines = [self._line(index) for index in range(len(self.table.rows))]
        # Each layer has four tensors of two bytes a number.
        position_bytes = 8 * case.declared.get("hidden_size", 1024) * case.declared.get("num_hidden_layers", 32)
        self._traceable = min(_TRACE_BYTES // position_bytes, _TRACED_POSITIONS)
        lengths = np.cumsum([len(line.ids) for line in self.lines])
        self._traced_rows = max(int(np.searchsorted(lengths, min(_TRACED_POSITIONS, 2 * self._traceable))) + 1, 2)

    def run(self) -> None:
        """The engine goes first, since it may have to be woken, and then makes room for the trainer again."""
        with self.attempt("the engine"):
            self._require_time()
            with self._engine.awake():
                self._ask_engine()
        with self.attempt("the trainer"):
            self._require_time()
            self._ask_trainer()
        if any(answer.trace for answer in self._answers):
            with self.attempt("the modules"):
                self._compare_modules()
        elif self._answers:
            self.untested.append("the modules, routing and the head: the engine's forward pass could not be traced")

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """After a refusal, such as a head that is no plain matrix, the rest is still tried. After an error, not."""
        try:
            yield
        except BrokenJobError:
            raise
        except TimError as error:
            self.untested.append(f"{what}: {getattr(error, 'cause', error)}")
        except Exception as error:
            self._has_failed = True
            self.untested.append(f"{what}: {describe(error)}")

    @property
    def seconds_left(self) -> float:
        """Each call to a side is given these."""
        self._require_time()
        return max(self._deadline - time.monotonic(), _LEAST_SECONDS)

    def _require_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise TimError("tim.diagnose.seconds ran out")
        if self._has_failed:
            raise TimError("the diagnosis stops at its first error")

    def score(self, lines: Sequence[Line], **options: Any) -> Scores:
        job = Job(lines, **{"temperature": self.temperature, "size": self._size, **options})
        return self._trainer.run(job, self.seconds_left)

    def column(self, log_probs: Sequence[Tensor | list[float]]) -> Array:
        """The column covers as many of the first rows as are given."""
        rows = zip(log_probs, self.lines, strict=False)
        return np.concatenate([np.asarray(values, float)[line.kept.numpy() + 1] for values, line in rows])

    def project(self, hidden: Tensor) -> Tensor:
        return self._trainer.project(hidden, self.seconds_left)

    def _line(self, index: int) -> Line:
        positions = torch.from_numpy(self.table.position[self.table.row == index])
        return Line(torch.from_numpy(self.table.rows[index].token_ids[: int(positions[-1]) + 1]).long(), positions - 1)

    def _watch(self, ids: list[int], kept: Tensor, endings: list[str]) -> TraceRequest:
        """Returns the kept positions, and as many before the last of them as there is room for."""
        room = self._traceable * (1 if "" in endings else 4)
        positions = torch.cat([kept, torch.arange(max(int(kept[-1]) - room, 0), int(kept[-1]))]).unique()
        return TraceRequest(
            ids, (kept if endings == [_LAST_NORM] else positions).tolist(), endings, self._engine.is_idle
        )

    @property
    def _has_routers(self) -> bool:
        return any("expert" in key and value for key, value in self.case.declared.items())

    @property
    def has_free_routers(self) -> bool:
        return self._has_routers and self.case.routes is None

    def _ask_engine(self) -> None:
        self.settings["engine"] = self._engine.settings()
        answers = []
        for index, line in enumerate(self.lines):
            if index < self._traced_rows:
                endings = [""]
            else:
                endings = [_LAST_NORM, *([_MLP_INPUT] if self._has_routers else [])]
            answers.append(self._engine.prefill(self._watch(line.ids.tolist(), line.kept, endings), self.seconds_left))
            ours = self.table.rows[0].trainer_version
            theirs = answers[-1].version
            if None not in (ours, theirs) and ours != theirs:
                raise TimError(f"it holds the weights of version {theirs}, and the trainer those of {ours}")
        self.columns["prefill"] = self.column([answer.log_probs for answer in answers])
        self._answers = answers
        self._keep_hidden("prefill", [answer.trace for answer in answers])
        # New tokens from where the worst row goes wrong. They reach no further than the longest row, which fits.
        worst = self.lines[0]
        longest = max(len(row.mask) for row in self.table.rows)
        start = max(min(int(worst.kept[0]) + 1, longest - _DECODED), self.table.rows[0].prompt_length)
        count = min(_DECODED, longest - start)
        kept = torch.arange(start - 1, start + count - 1)
        watch = self._watch(worst.ids[:start].tolist(), kept, [""])
        decoding = self._engine.decode(watch, count, self.seconds_left)
        again = self._engine.prefill(replace(watch, ids=decoding.ids, endings=[_LAST_NORM]), self.seconds_left)
        self.decoded = (np.array(decoding.log_probs[start:]), np.array(again.log_probs[start:]))
        self._decoding = decoding

    def _ask_trainer(self) -> None:
        self.settings["trainer"] = self._trainer.settings()
        routes = self.case.routes
        # What both sides have overridden alike is the run's own choice.
        agreed = {key: value for key, value in self.settings.get("engine", {}).items() if key in self.case.declared}
        agreed = {key: value for key, value in agreed.items() if self.settings["trainer"].get(key, ...) == value}
        self.case = replace(self.case, declared=self.case.declared | agreed)
        self._keep("alone", self.score(self.lines))
        self._keep("shaken", self.score(self.lines, tap="shake"))
        twice = self.score(self.lines, together=True, repeats=2).log_probs
        self.columns |= {"batch": self.column(twice), "again": self.column(twice[len(self.lines) :])}
        self._keep("training", self.score(self.lines, together=True, with_dropout=True))
        lines = self.lines
        if routes:
            rows = zip(self.lines, self.table.rows, strict=True)
            lines = [replace(line, routes=routes[row][: len(line.ids)]) for line, row in rows]
            self._keep("replayed", self.score(lines))
        if self.table.rows[0].trainer is None:  # the run skips the recompute
            scores = self.score(lines, together=True, temperature=self.table.info.effective_temperature)
            self.table = replace(self.table, trainer=self.column(scores.log_probs))

    def _compare_modules(self) -> None:
        traced = [replace(line, trace=answer.trace) for line, answer in zip(self.lines, self._answers, strict=True)]
        phases: dict[Phase, list[Errors]] = {"prefill": self.score(traced[: self._traced_rows], tap="compare").errors}
        if self._has_routers:
            self._keep("routed", self.score(traced, tap="route"))
        decoding = self._decoding
        trace = decoding.trace if decoding else None
        if decoding and trace and _LAST_NORM in trace.seen and trace.seen[_LAST_NORM][-1]:
            kept = trace.positions[-len(self.decoded[0]) :]  # type: ignore[index]
            line = Line(torch.tensor(decoding.ids), kept, trace=trace)
            phases["decode"] = self.score([line], tap="compare").errors
            self._keep_decoded(line)
        else:
            self.untested.append("the modules in decode: the engine was busy, or replayed a CUDA graph")
        self.location = judge(phases, _FUSED * self._size)

    def _keep_decoded(self, line: Line) -> None:
        """Decoding differs from the trainer in its own way, so these tokens join those that the split is taken on."""
        traces = {"prefill": line.trace, "alone": self.score([line]).hidden[0]}
        if self._has_routers:
            traces["routed"] = self.score([line], tap="route").hidden[0]
        found = {name: _last_norm(trace, line.kept) for name, trace in traces.items()}
        if all(states is not None for states in found.values()):
            self.hidden |= {f"decoded {name}": states for name, states in found.items() if states is not None}

    def _keep(self, name: str, scores: Scores) -> None:
        self.columns[name] = self.column(scores.log_probs)
        self._keep_hidden(name, scores.hidden)

    def _keep_hidden(self, name: str, traces: Sequence[Trace | None]) -> None:
        parts = [_last_norm(trace, line.kept) for trace, line in zip(traces, self.lines, strict=False)]
        if parts and all(part is not None for part in parts):
            self.hidden[name] = torch.cat(parts)  # type: ignore[arg-type]


def _last_norm(trace: Trace | None, positions: Tensor) -> Tensor | None:
    if trace is None or _LAST_NORM not in trace.values:
        return None
    rows = trace.find(positions)[1]
    if len(rows) == len(positions) and trace.seen[_LAST_NORM][rows].all():
        return trace.values[_LAST_NORM][rows]
    return None


def _examined(case: Case) -> Table:
    """Returns a stretch of each row's tokens. Those from older weights are taken only if there are no others."""
    table = Table.of(case.rows)
    usable = is_finite(table.rollout) & (table.position > 0) & (table.position < case.max_length)
    if case.rows[0].trainer is not None:
        usable &= table.finite
    if (usable & (table.lag == 0)).any():
        usable &= table.lag == 0
    if not usable.any():
        raise TimError(f"no row has a finite log-prob within tim.diagnose.max_length={case.max_length} tokens")
    present, index = np.unique(table.row[usable], return_inverse=True)
    table = replace(table.where(usable), rows=[case.rows[place] for place in present], row=index)
    tokens = token_budget(case.declared.get("vocab_size"))
    return around_onsets(table, max(tokens // len(present), 1))
