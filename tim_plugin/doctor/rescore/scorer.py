"""Scores a few rows again, as configured or under some changes."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tim_plugin.align.routing import replay_routes
from tim_plugin.data.routes import validate_routes
from tim_plugin.doctor.rescore.changes import Pass, Setup, Stage
from tim_plugin.doctor.rescore.edits import editing_cache
from tim_plugin.doctor.rescore.images import Pixels
from tim_plugin.doctor.rows import Array, Row
from tim_plugin.doctor.table import Table
from tim_plugin.errors import TimError
from tim_plugin.hf.precision import fast_float32_matmul, fast_matmul
from tim_plugin.hf.routers import route_layout
from tim_plugin.hf.settings import HeadSettings, Settings, Variants, read_settings
from tim_plugin.hf.types import Model
from tim_plugin.hf.vision import image_token_id
from tim_plugin.hf.widening import computes_in_float32

_BATCH_TOKENS = 8192
_IMPOSSIBLE = -1e3  # in place of a log-prob that is not finite, so that distances stay finite
# Logits that may be held at a time, with a floor and a ceiling in tokens.
_LOGITS = 16e6
_SCORED_TOKENS = (256, 2048)
# A row goes wrong at a third of its worst gap, and a quarter of its window lies before that.
_ONSET = 3
_LEAD_IN = 4


@dataclass(frozen=True)
class Adapter:
    """The model without its LoRA adapter, and the adapter's config."""

    base: Model
    config: Mapping[str, Any]


@dataclass(frozen=True)
class Reference:
    """`model` has the trainer's weights, and `earlier` older ones by name. All compute in float32, without dropout."""

    model: Model
    earlier: Mapping[str, Model] = field(default_factory=dict)
    adapter: Adapter | None = None
    media_ids: frozenset[int] = frozenset()  # those that stand for parts of images, videos and sounds
    pixels: Pixels | None = None  # if the checkpoint has an image processor

    def lacks_media(self, row: Row) -> bool:
        """Returns whether the row has placeholders that the model cannot be given anything for."""
        lacking = set(self.media_ids)
        if self.pixels and row.image_files:
            lacking.discard(image_token_id(self.model.config) or -1)
        return bool(np.isin(row.token_ids, list(lacking)).any())


class Scorer:
    """Scores `table`'s tokens with plain transformers, and with inputs that it builds from the token ids and images."""

    def __init__(self, reference: Reference, table: Table) -> None:
        self.reference = reference
        self.model = reference.model
        self._set_up(table, read_settings(self.model.config, with_lists=True), self.model.device)
        self._images = [() if reference.lacks_media(row) else row.image_files for row in self.rows]
        for index, row in enumerate(self.rows):
            if self._images[index] and reference.pixels:
                reference.pixels.of_row(row)
                # A model refuses images that have no placeholders, even after the last token that is scored.
                end = np.flatnonzero(row.token_ids == image_token_id(self.model.config)).max(initial=0) + 1
                self.token_ids[index] = row.token_ids[: max(end, len(self.token_ids[index]))]
        self.routes = self._read_routes()
        self._held = [weight.data for weight in self.model.parameters() if weight.dtype == torch.float32]

    def _set_up(self, table: Table, declared: Settings, device: torch.device) -> None:
        self.table = table
        self.rows = table.rows
        self.info = table.info
        self.declared = declared
        self.head = HeadSettings.of(declared)
        self.temperature = self.info.effective_temperature
        ends = [table.position[table.row == index].max() + 1 for index in range(len(self.rows))]
        self.token_ids = [row.token_ids[:end] for row, end in zip(self.rows, ends, strict=True)]
        self.tokens = torch.tensor(table.token_ids, dtype=torch.long, device=device)
        self.kept_sizes = _kept_sizes(table).to(device)
        # Logits are large, and log-probs small.
        self._forward = functools.lru_cache(3)(self._forward_all)
        self.cumulative = functools.lru_cache(2)(self._cumulative)
        self._scores: dict[Setup, Array] = {}
        self._previews: dict[tuple[Setup, int], Array] = {}
        self.memo: dict[object, Any] = {}  # for causes

    @functools.cached_property
    def variants(self) -> Variants:
        return Variants(self.model)

    @functools.cached_property
    def _narrow_weights(self) -> dict[int, tuple[Tensor, Tensor]]:
        return {weight.data_ptr(): (weight, weight.bfloat16()) for weight in self._held}

    def in_bfloat16(self, weight: Tensor) -> Tensor:
        """The model's own float32 weights are rounded once. Those that a change has edited are rounded anew."""
        held, narrow = self._narrow_weights.get(weight.data_ptr(), (None, None))
        if held is None or narrow is None or not weight.is_set_to(held):
            return weight.bfloat16()
        return narrow

    def scores(self, setup: Setup = ()) -> Array:
        if setup not in self._scores:
            self._scores[setup] = _finite(self._compute(setup))
        return self._scores[setup]

    def preview(self, setup: Setup, row: int) -> Array:
        """Returns one row's log-probs under those of the changes that act in the forward pass.

        That costs a row, not all.
        """
        key = _in_forward(setup), row
        if key not in self._previews:
            logits = self._run(key[0], [row]) / self.temperature
            tokens = self.tokens[torch.from_numpy(self.table.row == row)]
            self._previews[key] = _finite(token_log_probs(logits, tokens).cpu().double().numpy())
        return self._previews[key]

    def logits(self, setup: Setup) -> Tensor:
        """Returns logits shaped [tokens, vocabulary], after the temperature and within the sampling sets that the run
        replayed.
        """
        logits = self._forward(_in_forward(setup))
        for change in setup:
            logits = change.process(self, logits)
        if self.temperature != 1:
            logits = logits / self.temperature
        if self.kept_sizes.any() and not any(change.drops_sets for change in setup):
            logits = self._within_sets(logits)
        return logits

    def _compute(self, setup: Setup) -> Array:
        if setup and setup[-1].stage >= Stage.SCORES:
            return setup[-1].adjust(self, self.scores(setup[:-1]), setup[:-1])
        if setup and setup[-1].stage == Stage.SOFTMAX:
            scores = setup[-1].read(self, self.logits(setup))
        else:
            scores = token_log_probs(self.logits(setup), self.tokens)
        return scores.cpu().double().numpy()

    def _within_sets(self, logits: Tensor) -> Tensor:
        """A set of n is taken to be the sampled token and the n - 1 likeliest others."""
        sizes = self.kept_sizes.clamp(max=logits.shape[1])
        ranked = logits.scatter(1, self.tokens[:, None], torch.inf)
        least = ranked.topk(int(sizes.max())).values.gather(1, (sizes[:, None] - 1).clamp(min=0))
        return logits.masked_fill((ranked < least) & (sizes[:, None] > 0), -torch.inf)

    def _cumulative(self, setup: Setup) -> Tensor:
        """Returns the probability of the likeliest token, of the two likeliest, and so on, as [tokens, vocabulary]."""
        probs = self.logits(setup).softmax(-1).neg_().cpu().numpy()
        probs.sort()  # many times as fast as torch's
        return torch.from_numpy(probs).neg_().cumsum_(-1)

    def _forward_all(self, setup: Setup) -> Tensor:
        size = max(1, _BATCH_TOKENS // max(map(len, self.token_ids)))
        rows = list(range(len(self.rows)))
        parts = [self._run(setup, rows[start : start + size]) for start in range(0, len(rows), size)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _run(self, setup: Setup, rows: list[int]) -> Tensor:
        token_ids = [self.token_ids[row] for row in rows]
        routes = [self.routes[row] for row in rows] if self.routes else None
        run = Pass(self.model, rows, token_ids, [np.arange(len(ids)) for ids in token_ids], routes)
        run.images = [self._images[row] for row in rows]
        for change in setup:
            change.prepare(self, run)
        return self.forward(run)

    @torch.no_grad()
    def forward(self, run: Pass) -> Tensor:
        """Returns the logits of the table's tokens in these rows. The head runs on those alone."""
        model = run.model
        positions = run.positions or [np.arange(len(ids)) for ids in run.token_ids]
        inputs: dict[str, object] = {
            "input_ids": run.per_token(run.token_ids.__getitem__),
            "attention_mask": run.per_token(lambda index: np.ones(len(run.token_ids[index]))),
            "position_ids": run.per_token(positions.__getitem__).clamp(0, max_positions(self.model) - 1),
            "use_cache": run.edit_cache is not None,
        }
        if any(run.images) and self.reference.pixels:
            inputs |= self.reference.pixels.inputs(run, [self.rows[row] for row in run.rows], inputs)
        if run.edit_cache:
            inputs["past_key_values"] = editing_cache(model, run.edit_cache)
        places = self._places(run)
        with ExitStack() as stack:
            for context in run.contexts:
                stack.enter_context(context)
            stack.enter_context(fast_float32_matmul(model) if computes_in_float32(model) else fast_matmul(model))
            if run.routes:
                stack.enter_context(replay_routes(model, run.per_token(run.routes.__getitem__, -1)))
            head = model.get_output_embeddings()
            stack.enter_context(head.register_forward_pre_hook(lambda _, args: (args[0][places][None],)))
            return model(**inputs).logits[0].float().to(self.tokens.device)

    def _places(self, run: Pass) -> tuple[Tensor, Tensor]:
        """Returns the row and the column of the hidden state that predicts each scored token."""
        rows = []
        columns = []
        for index, row in enumerate(run.rows):
            is_scored = np.isin(run.origins[index], self.table.position[self.table.row == row])
            columns.append(np.flatnonzero(is_scored) - 1)
            rows.append(np.full(len(columns[-1]), index))
        return torch.from_numpy(np.concatenate(rows)), torch.from_numpy(np.concatenate(columns))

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


class HeadScorer(Scorer):
    """Has the head's `outputs` from a live job in place of a model. It takes the changes that come after the head."""

    def __init__(self, outputs: Tensor, declared: Settings, table: Table) -> None:
        self._set_up(table, declared, outputs.device)
        self._given = self.head.apply(outputs)

    def _forward_all(self, setup: Setup) -> Tensor:
        return self._given


def token_log_probs(logits: Tensor, tokens: Tensor) -> Tensor:
    """The inputs are shaped [tokens, vocabulary] and [tokens]."""
    log_probs = logits.float().log_softmax(-1)
    return log_probs.gather(1, tokens[:, None])[:, 0]


def vocabulary(model: Model) -> int:
    return model.get_input_embeddings().num_embeddings


def require_vocabulary(model: Model, rows: Sequence[Row]) -> None:
    for row in rows:
        if (highest := row.token_ids.max()) >= vocabulary(model):
            raise TimError(f"{row.where}: token_ids holds {highest}, but --model has {vocabulary(model)} tokens")


def max_positions(model: Model) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30


def token_budget(vocab_size: int | None) -> int:
    """Returns how many tokens' logits may be held at a time. The fewest, if the vocabulary's size is not known."""
    return int(np.clip(_LOGITS / (vocab_size or _LOGITS), *_SCORED_TOKENS))


def around_onsets(table: Table, count: int) -> Table:
    """Returns that many tokens of each row, from a little before where its gap opens.

    What follows them need not be run.
    """
    keep = np.zeros(len(table), bool)
    for index in range(len(table.rows)):
        own = np.flatnonzero(table.row == index)
        gaps = np.nan_to_num(table.gap[own])
        onset = int((gaps >= gaps.max() / _ONSET).argmax())
        start = max(min(onset - count // _LEAD_IN, len(own) - count), 0)
        keep[own[start : start + count]] = True
    return table.where(keep)


def _in_forward(setup: Setup) -> Setup:
    return tuple(change for change in setup if change.stage <= Stage.FORWARD)


def _finite(scores: Array) -> Array:
    return np.nan_to_num(scores, nan=_IMPOSSIBLE, neginf=_IMPOSSIBLE, posinf=-_IMPOSSIBLE)


def _kept_sizes(table: Table) -> Tensor:
    sizes = np.zeros(len(table), np.int64)
    for index, row in enumerate(table.rows):
        if row.kept_sizes is not None:
            own = table.row == index
            sizes[own] = row.kept_sizes[table.position[own]]
    return torch.from_numpy(sizes)
