"""What rescoring costs, in forward passes, and that its short cuts leave the numbers alone."""

import copy
import os
import subprocess
import sys

import pytest
import torch

from tests.doctor.test_diagnosis import run
from tests.doctor.test_search import sample
from tim_plugin.doctor.causes.module_output import Scaled
from tim_plugin.doctor.causes.temperature import Scale
from tim_plugin.doctor.evidence.selection import select
from tim_plugin.doctor.rescore.edits import replaced
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.rounding import Bfloat16, Rounding
from tim_plugin.doctor.rescore.scorer import Reference, Scorer
from tim_plugin.doctor.rescore.search import Search
from tim_plugin.doctor.rows import parse_row
from tim_plugin.hf.precision import _MatmulInFloat32


@pytest.fixture
def passes(monkeypatch):
    """The type of the weights in each forward pass."""
    types = []
    forward = Scorer.forward

    def counted(scorer, run):
        with run.model.register_forward_pre_hook(lambda model, _: types.append(model.dtype)):
            return forward(scorer, run)

    monkeypatch.setattr(Scorer, "forward", counted)
    return types


def scorer_of(records, model):
    rows = [parse_row(record, "a row", {}) for record in records]
    return Scorer(Reference(model), select(rows, model))


@pytest.mark.parametrize(("left", "tried"), [(1.25, []), (1.8, ["passes"]), (2.5, ["passes", "sweep"])])
def test_dearer_causes_are_tried_only_while_enough_of_the_gap_is_left(dense, left, tried):
    """`left` is what the right cause leaves, in units of the noise."""
    scorer = scorer_of(run(dense, "reported before 0.6"), dense.versions[-1])
    right = Scale(scorer.temperature)
    noise = Fit(scorer, scorer.table.rollout, 0).adding(right).distance / left
    asked = set()
    trials = {"temperature": lambda _: [right]}
    for name in ("passes", "sweep"):
        trials[name] = lambda _, name=name: asked.add(name) or []
    fit = Search(trials, sweeps={"sweep"}).explain(Fit(scorer, scorer.table.rollout, noise))
    assert list(fit.changes) == ["temperature"]
    assert sorted(asked) == tried


@pytest.mark.parametrize(("costly", "count"), [({"dear"}, 0), ((), 1)])
def test_a_small_gap_that_is_down_to_rounding_needs_no_passes_on_a_side_in_bfloat16(dense, costly, count):
    scorer = scorer_of(run(dense, "reported before 0.6"), dense.versions[-1])
    partial = Scale(0.82)
    plain = Fit(scorer, scorer.table.rollout, 0)
    noise = plain.adding(partial).distance
    assert 0.5 < noise / plain.distance < 2 / 3
    asked = []
    trials = {"temperature": lambda _: [partial], "dear": lambda _: asked.append(1) or []}
    Search(trials, passes=costly).explain(Fit(scorer, scorer.table.rollout, noise))
    assert len(asked) == count


def test_an_estimate_is_in_bfloat16_only_while_rounding_cannot_matter(dense, passes):
    def halve(model):
        model.model.layers[0].mlp.down_proj.weight.data *= 0.5

    scorer = scorer_of(sample(dense, engine=[halve]), dense.versions[-1])
    fit = Fit(scorer, scorer.table.rollout, Rounding(scorer).noise, quick=Bfloat16(True))
    wrong = Scaled(("model.layers.0.mlp",), "", 2.0)
    right = Scaled(("model.layers.0.mlp",), "", 0.5)
    expected = fit.preview(wrong)
    passes.clear()
    assert fit.estimate(wrong) == pytest.approx(expected, rel=0.05)
    assert passes == [torch.bfloat16]
    assert fit.estimate(right) == fit.preview(right)
    assert passes == [torch.bfloat16, torch.bfloat16, torch.float32]


def test_a_moe_is_never_estimated_in_bfloat16(dense, moe, monkeypatch):
    monkeypatch.setattr("tim_plugin.hf.precision.has_native_bf16", lambda: True)
    assert Rounding(scorer_of(sample(dense), dense.versions[-1])).quick == Bfloat16(True)
    assert Rounding(scorer_of(sample(moe), moe.versions[-1])).quick is None


def test_a_weight_is_rounded_once_unless_a_change_has_edited_it(dense):
    model = copy.deepcopy(dense.versions[-1])
    scorer = scorer_of(sample(dense), model)
    weight = model.model.layers[0].self_attn.o_proj.weight
    assert scorer.in_bfloat16(weight) is scorer.in_bfloat16(weight)
    for edit in (torch.neg, torch.t):  # a transpose starts at the same address
        with replaced([weight], edit):
            assert scorer.in_bfloat16(weight).equal(weight.bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_large_product_is_rounded_once(dtype, has_bias):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 2, 300, generator=generator).to(dtype).transpose(0, 1)
    weight = torch.randn(300, 4000, generator=generator).to(dtype).T  # more than one block
    bias = torch.randn(4000, generator=generator).to(dtype) if has_bias else None
    with torch.no_grad(), _MatmulInFloat32(dtype):
        product = torch.nn.functional.linear(inputs, weight, bias)
    expected = inputs.double() @ weight.double().T + (bias.double() if has_bias else 0)
    assert product.dtype == dtype
    torch.testing.assert_close(product.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.parametrize(
    ("given", "spins"), [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None")]
)
def test_a_command_s_threads_spin_little_unless_the_user_has_chosen(given, spins):
    program = "import os; from tim_plugin.cli.process import *; tune_process(); print(os.getenv('GOMP_SPINCOUNT'))"
    variables = {name: value for name, value in os.environ.items() if "OMP_" not in name} | given
    assert subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).strip() == spins
