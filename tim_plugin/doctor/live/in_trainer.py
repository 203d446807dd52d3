"""The part of a live diagnosis that runs beside a trainer's model. Every rank takes the same steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tim_plugin.doctor.live.in_engine import held_settings
from tim_plugin.doctor.live.inputs import plain_inputs
from tim_plugin.doctor.live.sides import DROPOUT, FOREIGN_CODE, RESTORED, ROUTER_BIAS, SPECIAL_IDS, Job, Line, Scores
from tim_plugin.doctor.locate.compare import ActivationPatcher, NoiseInjector
from tim_plugin.doctor.locate.hooks import SiteHooks, Spot, flat_layout
from tim_plugin.doctor.locate.sites import FINAL, Site, boundaries, router_of
from tim_plugin.doctor.locate.traces import Trace
from tim_plugin.doctor.rescore.edits import replaced
from tim_plugin.errors import TimError
from tim_plugin.hf.dropout import dropout_settings, random_modules
from tim_plugin.hf.provenance import foreign_code
from tim_plugin.hf.routers import in_bfloat16, router_biases
from tim_plugin.hf.settings import Settings, Variants, read_settings
from tim_plugin.hf.structure import special_ids, whole_models

# Log-probs of each line's tokens, lined up with its ids, or nothing on a rank that does not get them.
Forward = Callable[[Sequence[Line], Job], list[Tensor]]
_DEPARTURES_SHOWN = 3


class RankScorer:
    """`chunks` are this rank's parts of the model. `positions` gives those of its so many tokens of one row.

    Under sequence parallelism, the framework `splits_rows` before the model sees them.
    """

    def __init__(
        self,
        chunks: Sequence[nn.Module],
        forward: Forward,
        positions: Callable[[int], Tensor],
        splits_rows: bool = False,
    ) -> None:
        self._chunks = chunks
        self._forward = forward
        self._layout = flat_layout(positions)
        self._splits_rows = splits_rows
        self._model = next(iter(whole_models(chunks[0])), None)
        self._variants = Variants(self._model) if self._model is not None else None

    def settings(self) -> Settings:
        found: Settings = {}
        if self._model is not None:
            found = read_settings(self._model.config) | {DROPOUT: dropout_settings(self._model.config)}
            found[FOREIGN_CODE] = foreign_code(self._model.base_model)
            found[SPECIAL_IDS] = special_ids(self._model.config.get_text_config())
        for chunk in self._chunks:
            found |= held_settings(chunk)
        if self._variants and (departures := self._variants.departures()):
            named = [f"{name}.{key}{_compared(*values)}" for (name, key), values in departures.items()]
            found[RESTORED] = ", ".join(named[:_DEPARTURES_SHOWN] + (["..."] if len(named) > _DEPARTURES_SHOWN else []))
        return found

    @torch.no_grad()
    def run(self, job: Job) -> Scores:
        """The model has to be in evaluation mode. It is left so, and the random state as it was."""
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices), ExitStack() as stack:
            try:
                stack.enter_context(self._changed(dict(job.changes)))
            except TimError as error:
                return Scores(unsupported_reason=str(error))
            for module in [layer for chunk in self._chunks for layer in random_modules(chunk)] * job.with_dropout:
                stack.callback(setattr, module, "training", module.training)
                module.training = True
            if job.together:
                return Scores([row for _ in range(job.repeats) for row in self._forward(job.lines, job)])
            scores = Scores()
            sites = self._sites()
            errors: list[Exception] = []
            for line in job.lines:
                self._run_alone(line, job, sites, scores, partial(SiteHooks, whole=False, errors=errors))
            if errors:
                raise errors[0]
            return scores

    def _sites(self) -> list[Site]:
        try:
            return boundaries(self._chunks)
        except TimError:  # a stage of a pipeline may hold no layer
            return []

    def _run_alone(
        self, line: Line, job: Job, sites: list[Site], scores: Scores, hooks: Callable[..., SiteHooks]
    ) -> None:
        kept = Trace(line.kept)
        visit: Callable[[Spot, Tensor], Tensor | None] = NoiseInjector(job.size) if job.tap == "shake" else _leave
        patcher = ActivationPatcher(line.trace or Trace(line.kept), self._layout)
        if job.tap == "compare":
            visit = patcher
        last = [Site(site.key, site.name, site.module, site.layer) for site in sites if site.key == FINAL]
        with ExitStack() as stack:
            stack.enter_context(hooks(last, partial(kept.record, self._layout)).attached())
            stack.enter_context(hooks(sites * (visit is not _leave), visit).attached())
            if job.tap == "route":
                stack.enter_context(hooks(_routers(sites), _inputs_only(patcher)).attached())
            fed = []
            if job.hidden_ids is not None and self._model is not None and not self._splits_rows:
                fed = stack.enter_context(plain_inputs(self._model.base_model, line.ids, job.hidden_ids))
            scores.log_probs += self._forward([line], job)
            if fed:
                scores.inputs = (scores.inputs or set()).union(*fed)
            if job.tap == "compare":
                patcher.shake(job.size)
                self._forward([line], job)
        scores.hidden.append(kept)
        scores.errors += patcher.errors.values()

    @contextmanager
    def _changed(self, changes: Settings) -> Iterator[None]:
        with ExitStack() as stack:
            if changes.pop(ROUTER_BIAS, None):
                biases = [bias for chunk in self._chunks for bias in router_biases(chunk)]
                stack.enter_context(replaced(biases, in_bfloat16))
            if changes and self._variants is None:
                raise TimError("only a Hugging Face model can be run with other settings")
            if self._variants and changes.pop(RESTORED, None):
                stack.enter_context(self._variants.restored())
            if self._variants and changes:
                stack.enter_context(self._variants.applied(changes))
            yield


def _leave(spot: Spot, values: Tensor) -> None:
    return None


def _routers(sites: list[Site]) -> list[Site]:
    """Returns each under the key of its block, whose input is its own."""
    found = ((site, router_of(site.module)) for site in sites if site.key.endswith("mlp"))
    return [Site(site.key, site.name, router, site.layer, site.name) for site, router in found if router is not None]


def _inputs_only(patcher: ActivationPatcher) -> Callable[[Spot, Tensor], Tensor | None]:
    return lambda spot, values: patcher(spot, values) if spot.key.endswith("/in") else None


def _compared(actual: Any, wanted: Any) -> str:
    if not isinstance(actual, Tensor):
        return f" is {actual}, not {wanted}"
    is_rounded = actual.float().cpu().equal(wanted.bfloat16().float())
    return " is rounded to bfloat16" if is_rounded else " has other values"
