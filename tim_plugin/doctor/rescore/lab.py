"""Rescores a few rows with a model, as configured or with some changes. Each hypothesis brings its own changes."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tim_plugin.align.routing import replay_routes
from tim_plugin.data.findings import Side
from tim_plugin.data.routes import validate_routes
from tim_plugin.doctor.rows import Array, Row
from tim_plugin.doctor.table import Table
from tim_plugin.errors import TimError
from tim_plugin.hf.precision import fast_matmul
from tim_plugin.hf.routers import route_layout
from tim_plugin.hf.settings import HeadSettings, Settings, Variants, read_settings
from tim_plugin.hf.types import Model

# The stages at which a change acts, in the order of a sampler.
WEIGHTS, TOKENS, FORWARD, HEAD, PENALTY, TEMPERATURE, SCORES = range(7)
_BATCH_TOKENS = 8192
_IMPOSSIBLE = -1e3  # in place of a log-prob that is not finite, so that distances stay finite
# Given a layer's index and its keys and values, returns those that attention uses.
CacheEdit = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Change:
    """One way in which a side may have departed from the configured model. Override the method of its stage."""

    stage: ClassVar[int] = FORWARD
    # Whether it may strike some rows and spare others.
    per_row: ClassVar[bool] = False
    # Whether it rounds. Noise then tips some values the other way, so even the right change leaves part of the gap.
    rounds: ClassVar[bool] = False

    def prepare(self, lab: "Lab", run: "Pass") -> None:
        """Edit a forward pass."""

    def process(self, lab: "Lab", logits: Tensor) -> Tensor:
        """New logits, [tokens, vocabulary]."""
        return logits

    def adjust(self, lab: "Lab", scores: Array, earlier: "Setup") -> Array:
        """New log-probs, given those under the changes before this one."""
        return scores

    def describe(self, lab: "Lab", side: Side) -> tuple[str, str]:
        """What reproduces the side's log-probs, to follow "when", and the fix."""
        raise NotImplementedError


Setup = tuple[Change, ...]


@dataclass
class Pass:
    """A forward pass over some of the lab's rows. `added` counts the tokens put before each row's own."""

    model: Model
    rows: list[int]
    token_ids: list[Array]
    routes: list[Tensor] | None
    added: list[int]
    positions: list[Array] | None = None
    contexts: list[AbstractContextManager[object]] = field(default_factory=list)
    edit_cache: CacheEdit | None = None

    def prepend(self, index: int, ids: Array) -> None:
        self.token_ids[index] = np.concatenate([ids, self.token_ids[index]])
        self.added[index] += len(ids)
        if self.routes:
            self.routes[index] = torch.nn.functional.pad(self.routes[index], (0, 0, 0, 0, len(ids), 0), value=-1)


class Lab:
    """Scores `table`'s tokens. Models compute in float32, in evaluation mode; `earlier` ones are keyed by name."""

    def __init__(self, model: Model, earlier: Mapping[str, Model], table: Table) -> None:
        self.model, self.earlier = model, earlier
        self._set_up(table, read_settings(model.config), model.device)
        self.routes = self._read_routes()

    def _set_up(self, table: Table, declared: Settings, device: torch.device) -> None:
        self.table, self.rows, self.settings = table, table.rows, table.rows[0]
        self.declared, self.head = declared, HeadSettings.of(declared)
        self.temperature = self.settings.divisor
        ends = [table.position[table.row == index].max() + 1 for index in range(len(self.rows))]
        self.token_ids = [row.token_ids[:end] for row, end in zip(self.rows, ends, strict=True)]
        tokens = [self.token_ids[row][position] for row, position in zip(table.row, table.position, strict=True)]
        self.tokens = torch.tensor(tokens, dtype=torch.long, device=device)
        # Logits are large, and log-probs small.
        self._forward = functools.lru_cache(3)(self._forward_all)
        self.cumulative = functools.lru_cache(2)(self._cumulative)
        self._scores: dict[Setup, Array] = {}
        self.memo: dict[object, Any] = {}  # for hypotheses

    @functools.cached_property
    def variants(self) -> Variants:
        return Variants(self.model)

    def scores(self, setup: Setup = ()) -> Array:
        if setup not in self._scores:
            if setup and setup[-1].stage >= SCORES:
                scores = setup[-1].adjust(self, self.scores(setup[:-1]), setup[:-1])
            else:
                scores = (
                    self._logits(setup).log_softmax(-1).gather(1, self.tokens[:, None])[:, 0].cpu().double().numpy()
                )
            self._scores[setup] = np.nan_to_num(scores, nan=_IMPOSSIBLE, neginf=_IMPOSSIBLE)
        return self._scores[setup]

    def _logits(self, setup: Setup) -> Tensor:
        logits = self._forward(tuple(change for change in setup if change.stage <= FORWARD))
        for change in setup:
            logits = change.process(self, logits)
        return logits if self.temperature == 1 else logits / self.temperature

    def _cumulative(self, setup: Setup) -> Tensor:
        """[tokens, vocabulary]: the probability of the likeliest token, of the two likeliest, and so on."""
        probs = self._logits(setup).softmax(-1).neg_().cpu().numpy()
        probs.sort()  # many times as fast as torch's
        return torch.from_numpy(probs).neg_().cumsum_(-1)

    def _forward_all(self, setup: Setup) -> Tensor:
        size = max(1, _BATCH_TOKENS // max(map(len, self.token_ids)))
        rows, parts = list(range(len(self.rows))), []
        for start in range(0, len(rows), size):
            run = self.start(rows[start : start + size])
            for change in setup:
                change.prepare(self, run)
            parts.append(self.forward(run))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def start(self, rows: list[int]) -> Pass:
        routes = [self.routes[row] for row in rows] if self.routes else None
        return Pass(self.model, rows, [self.token_ids[row] for row in rows], routes, [0] * len(rows))

    @torch.no_grad()
    def forward(self, run: Pass) -> Tensor:
        """The logits of the table's tokens in these rows. The head runs on those alone."""
        model, table = run.model, self.table.where(np.isin(self.table.row, run.rows))

        def padded(rows: Sequence[Array | Tensor], filler: int = 0) -> Tensor:
            return pad_sequence([torch.as_tensor(row).long() for row in rows], True, filler).to(model.device)

        positions = run.positions or [np.arange(len(ids)) for ids in run.token_ids]
        inputs: dict[str, object] = {
            "input_ids": padded(run.token_ids),
            "attention_mask": padded([np.ones(len(ids)) for ids in run.token_ids]),
            "position_ids": padded(positions).clamp(0, max_positions(self.model) - 1),
            "use_cache": run.edit_cache is not None,
        }
        if run.edit_cache:
            inputs["past_key_values"] = _editing_cache(model, run.edit_cache)
        row = table.row - run.rows[0]
        place = torch.as_tensor(row), torch.as_tensor(table.position + np.array(run.added)[row] - 1)
        with ExitStack() as stack:
            for context in run.contexts:
                stack.enter_context(context)
            stack.enter_context(fast_matmul(model))
            if run.routes:
                stack.enter_context(replay_routes(model, padded(run.routes, -1)))
            head = model.get_output_embeddings()
            stack.enter_context(head.register_forward_pre_hook(lambda _, args: (args[0][place][None],)))
            return model(**inputs).logits[0].float().to(self.tokens.device)

    def _read_routes(self) -> list[Tensor] | None:
        if not all(row.routes for row in self.rows):
            return None
        routes = []
        for row, ids in zip(self.rows, self.token_ids, strict=True):
            try:
                given = validate_routes(row.read_routes(), route_layout(self.model), row.mask, "this row")
            except TimError as error:
                raise TimError(f"{row.where}: {error}") from None
            routes.append(given[: len(ids)])
        return routes


class LogitsLab(Lab):
    """Has no model, but the head's `outputs` for `table`'s tokens. It takes the changes that come after the head."""

    def __init__(self, outputs: Tensor, declared: Settings, table: Table) -> None:
        self._set_up(table, declared, outputs.device)
        self._given = self.head.apply(outputs)

    def _forward_all(self, setup: Setup) -> Tensor:
        return self._given


def vocabulary(model: Model) -> int:
    return model.get_input_embeddings().num_embeddings


def require_vocabulary(model: Model, rows: Sequence[Row]) -> None:
    for row in rows:
        if (highest := row.token_ids.max()) >= vocabulary(model):
            raise TimError(f"{row.where}: token_ids holds {highest}, but --model has {vocabulary(model)} tokens")


def max_positions(model: Model) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30


@contextmanager
def replaced(tensors: Sequence[Tensor], change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Inside, each of a model's `tensors` holds its changed values."""
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.data = change(tensor.data)
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original


def _editing_cache(model: Model, edit: CacheEdit) -> object:
    from transformers import DynamicCache

    cache = DynamicCache(config=model.config)
    update = cache.update
    cache.update = lambda keys, values, layer, *args, **kwargs: update(
        *edit(layer, keys, values), layer, *args, **kwargs
    )
    return cache
