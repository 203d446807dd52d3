"""What the run's own weights and arithmetic do to a model's log-probs, measured on the scorer's tokens."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tim_plugin.align.head import fp32_linear
from tim_plugin.doctor.kl_stats import KLStats
from tim_plugin.doctor.rescore.changes import Change, Pass, Setup, Stage
from tim_plugin.doctor.rescore.edits import edited_weights, replaced, weights_of
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rescore.search import NO_GAP
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import k3_of
from tim_plugin.hf.precision import is_emulated
from tim_plugin.hf.quantization import FOREIGN_FORMATS, FORMATS, Scheme, built_in_scheme, sent_as
from tim_plugin.hf.types import Model
from tim_plugin.hf.widening import as_held

_FLOAT16 = 1 / 16  # of bfloat16's k3. Three more bits give 1/64, and this leaves room for its weights
_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class Bfloat16(Change):
    """The weights are rounded. The arithmetic is in bfloat16 too if it `computes`, but for a run's float32 head."""

    computes: bool

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        def rounded(weight: Tensor) -> Tensor:
            narrow = scorer.in_bfloat16(weight)
            return narrow if self.computes else narrow.to(weight.dtype)

        run.contexts.append(replaced(run.model.parameters(), rounded))
        if self.computes:
            run.contexts.append(as_held(run.model))
        head = run.model.get_output_embeddings()
        if self.computes and scorer.info.fp32_lm_head and isinstance(head, nn.Linear):
            run.contexts.append(head.register_forward_hook(lambda _, x, __: fp32_linear(x[0], head.weight, head.bias)))


@dataclass(frozen=True)
class Quantized(Change):
    """The weights, and any activations, are rounded by the quantiser that the engine and the trainer use.

    If it `spares_adapter`, only the base under a LoRA adapter is rounded.
    """

    format: str
    dtype: torch.dtype = torch.bfloat16
    spares_adapter: bool = False
    stage = Stage.TOKENS  # after any other change to the weights
    rounds = True

    @property
    def scheme(self) -> Scheme:
        if self.format in FOREIGN_FORMATS:
            return Scheme(FOREIGN_FORMATS[self.format], dtype=self.dtype)
        return built_in_scheme(self.format, self.dtype)

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        adapter = scorer.reference.adapter
        base = weights_of(adapter.base) if adapter and self.spares_adapter else {}
        run.contexts.append(_quantized(run.model, self.scheme, base))


@contextmanager
def _quantized(model: Model, scheme: Scheme, base: Mapping[str, Tensor]) -> Iterator[None]:
    with ExitStack() as stack:

        def rounded(name: str, weight: Tensor) -> Tensor | None:
            if weight.dim() < 2 or not scheme.covers(name):
                return None
            module = model.get_submodule(name.rpartition(".")[0])
            if scheme.format.activations and weight.dim() == 2:
                stack.enter_context(module.register_forward_pre_hook(lambda _, x: (scheme.round_input(x[0]), *x[1:])))
            if name not in base:
                return scheme.round(weight, *sent_as(name, module))
            plain = base[name].data.to(weight)
            return scheme.round(plain, *sent_as(name, module)) + (weight - plain)

        stack.enter_context(edited_weights(model, rounded))
        yield


def configured(scorer: Scorer) -> Setup:
    """Returns what both sides do by the run's own settings."""
    matched = scorer.info.matched_quantization
    if matched not in FORMATS:
        return ()
    is_float16 = scorer.info.engine_dtype == "float16"
    return (Quantized(matched, torch.float16 if is_float16 else torch.bfloat16),)


class Rounding:
    """`noise` is the mean |d| between the model in float32 and in bfloat16.

    `bases` are the ways in which a healthy side may hold the weights: as they are, or rounded if that changes them.
    """

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        base = configured(scorer)
        low = torch.from_numpy(scorer.scores((*base, Bfloat16(True))))
        for values in map(torch.from_numpy, (scorer.table.rollout, scorer.table.trainer)):
            if values.bfloat16().double().equal(values):  # this side's softmax is in bfloat16 too
                low = low.bfloat16().double()
        self.bases = [base]
        if not all(scorer.in_bfloat16(weight).to(weight.dtype).equal(weight) for weight in scorer.model.parameters()):
            self.bases.append((*base, Bfloat16(False)))
        self.quick = Bfloat16(True) if _has_quick_passes(scorer.model) else None
        self._low = low.numpy()
        self._exact = scorer.scores(base)
        self._rounded = scorer.scores(self.bases[-1])
        self._arithmetic = KLStats.of(k3_of(self._low - self._rounded))
        self.noise = max(float(np.abs(self._low - self._exact).mean()), NO_GAP)

    @functools.cached_property
    def usual(self) -> dict[str, KLStats]:
        """Returns, for each side, the k3 that arithmetic alone may put between its log-probs and the model's."""
        table = self._scorer.table
        info = self._scorer.info
        return {
            "engine": self._usual(table.rollout, table.trainer, info.engine_dtype),
            "trainer": self._usual(table.trainer, table.rollout, info.trainer_dtype),
        }

    def is_fine(self, values: Array) -> bool:
        """Returns whether a side is so near the model that it computes in float16 or float32."""
        least = min(KLStats.of(k3_of(scores - values)).k3 for scores in (self._exact, self._rounded))
        return least <= _FLOAT16 * self._arithmetic.k3

    def _usual(self, values: Array, other: Array, dtype: str | None) -> KLStats:
        if dtype:
            is_finer = dtype != "bfloat16" and not self._scorer.info.quantization
        else:
            is_finer = self.is_fine(values) or (self.is_fine(other) and self._lacks_rounding(values))
        return self._arithmetic.times(_FLOAT16 if is_finer else 1)

    def _lacks_rounding(self, values: Array) -> bool:
        """A side in bfloat16 follows what the rounding of the weights does, as the pass in bfloat16 does."""
        if len(self.bases) == 1:
            return False
        effect = self._rounded - self._exact
        expected = _rank_correlation(effect, self._low - self._exact)
        found = _rank_correlation(effect, values - self._exact)
        return found < expected / 2 and expected - found > _STANDARD_ERRORS / np.sqrt(len(values))


def _has_quick_passes(model: Model) -> bool:
    """In a MoE, rounding flips near-ties between experts, and so moves a single row by far more than the noise."""
    has_experts = any(weight.dim() == 3 or "expert" in name for name, weight in model.named_parameters())
    return not has_experts and not is_emulated(model.device, torch.bfloat16)


def _rank_correlation(left: Array, right: Array) -> float:
    differences = (left.argsort().argsort() - right.argsort().argsort()).astype(float)
    return 1 - 6 * float(differences @ differences) / max(len(left) ** 3 - len(left), 1)
