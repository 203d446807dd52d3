"""One side skips a module, runs it twice, or scales its output, as a missing or repeated all-reduce does."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tim_plugin.data.findings import Side
from tim_plugin.doctor.cause import Cause, Cost
from tim_plugin.doctor.locate.sites import FINAL, boundaries
from tim_plugin.doctor.rescore.changes import Change, Description, Pass, Stage
from tim_plugin.doctor.rescore.edits import edited_outputs, edited_weights, replaced
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.errors import TimError
from tim_plugin.hf.quantization import sent_as

NAME = "module_output"
_FIX = (
    "Compare that module's code on this side with transformers': its all-reduce under tensor parallelism, its residual "
    "connection, any fused norm, and the split of the layers between pipeline stages."
)
# An all-reduce that is repeated or averaged, and a module that is left out.
_FACTORS = (2.0, 0.5, 0.0)
_MOST_LAYERS = 48  # that are skipped one by one


@dataclass(frozen=True)
class Scaled(Change):
    names: tuple[str, ...]
    label: str
    factor: float

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        modules = map(run.model.get_submodule, self.names)
        run.contexts.append(edited_outputs(modules, lambda _, __, output: output * self.factor))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"the output of {self.label} is multiplied by {self.factor:.3g}", _FIX, self.label)


@dataclass(frozen=True)
class Skipped(Change):
    name: str

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        run.contexts.append(edited_outputs([run.model.get_submodule(self.name)], lambda _, given, __: given))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"{self.name} is skipped", _FIX, self.name)


@dataclass(frozen=True)
class Repeated(Change):
    name: str

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        module = run.model.get_submodule(self.name)
        run.contexts.append(edited_outputs([module], lambda _, __, output: _norm_again(module, output)))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"{self.name} is applied twice", _FIX, self.name)


def _norm_again(norm: nn.Module, values: Tensor) -> Tensor:
    """Runs it without its hooks, and so with the weights that it holds between passes."""
    with replaced(norm.parameters(), lambda weight: weight.to(values.dtype)):
        return norm.forward(values)


@dataclass(frozen=True)
class Unreduced(Change):
    """Of a projection that is split by its inputs between two ranks, only the first rank's sum is used."""

    projections: str
    stage = Stage.WEIGHTS

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        def edit(name: str, weight: Tensor) -> Tensor | None:
            if weight.dim() < 2 or not re.search(self.projections, name):
                return None
            if sent_as(name, run.model.get_submodule(name.rpartition(".")[0]))[1]:
                dim = -2
            else:
                dim = -1
            kept, lost = weight.chunk(2, dim)
            return torch.cat([kept, torch.zeros_like(lost)], dim)

        run.contexts.append(edited_weights(run.model, edit))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"the all-reduce after {self.projections} is left out, on two ranks", _FIX, "all_reduce")


def trials(fit: Fit) -> Iterator[Change]:
    model = fit.scorer.model
    try:
        sites = boundaries([model])
    except TimError:
        return
    names = {module: name for name, module in model.named_modules()}
    blocks = {kind: [names[site.module] for site in sites if site.key.endswith(kind)] for kind in ("mixer", "mlp")}
    groups = {
        "each attention": blocks["mixer"],
        "each MLP": blocks["mlp"],
        "each attention and MLP": blocks["mixer"] + blocks["mlp"],
        "each shared expert": [name for name in names.values() if re.search("shared_experts?$", name)],
        **{name: [name] for found in blocks.values() for name in (*found[:1], *found[-1:])},
    }
    yield from (Scaled(tuple(group), label, factor) for label, group in groups.items() if group for factor in _FACTORS)
    embedding = model.get_input_embeddings()
    for factor in (embedding.embedding_dim**0.5, embedding.embedding_dim**-0.5, 2.0):
        yield Scaled((names[embedding],), "the embedding", factor)
    for site in sites:
        if site.key == FINAL:
            yield from (Skipped(names[site.module]), Repeated(names[site.module]))
    after_attention = r"o_proj|attn\.c_proj|attention\.dense"
    after_mlp = r"down_proj|mlp\.c_proj|dense_4h_to_h"
    yield from map(Unreduced, (after_attention, after_mlp, f"{after_attention}|{after_mlp}"))
    layers = [name.rpartition(".")[0] for name in blocks["mixer"]]
    yield from map(Skipped, layers[::-1][:_MOST_LAYERS])


CAUSE = Cause(NAME, trials=trials, cost=Cost.SWEEP)
