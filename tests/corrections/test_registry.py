import math
import sys

import pytest
import torch

from tests.batches import from_ratios, quietly, random_batch
from tim_plugin import Batch, TimError, register_correction
from tim_plugin.config import parse_config, plugins
from tim_plugin.data import chunks

pytestmark = pytest.mark.usefixtures("clean_registries")


def test_options_are_validated_from_annotations_and_the_result_is_broadcast():
    @register_correction("limit")
    def limit(batch: "NotImportedHere", ratio: float, json: bool = False):  # noqa: F821
        batch.log_mean("limit/magnitude", batch.log_ratio.abs())
        return batch.log_ratio.abs().amax(-1, keepdim=True) <= math.log(ratio)

    result = quietly(from_ratios([[1.0, 4.0], [1.0, 1.0]]), {"limit": {"ratio": "3"}})
    assert result.weights.tolist() == [[0, 0], [1, 1]]
    assert result.metrics["tim/limit/dropped_token_ratio"] == 0.5
    assert result.metrics["tim/limit/magnitude"] == pytest.approx(math.log(4) / 4)
    with pytest.raises(TimError, match=r"tim.corrections.limit.ratio is 'high'.*valid number"):
        parse_config({"corrections": {"limit": {"ratio": "high"}}})


def test_a_correction_sees_the_whole_batch_finite_unless_it_says_otherwise(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 12)
    seen = []

    @register_correction("look", needs_policy=True)
    def look(batch: Batch):
        seen.append(batch)
        return torch.tensor(1.0)

    batch = random_batch(0)
    batch["rollout_log_probs"][0, 0] = batch["old_log_probs"][0, 1] = batch["log_probs"][0, 2] = math.nan
    quietly(batch, {"look": {}})
    (view,) = seen
    for name in ("rollout_log_probs", "old_log_probs", "log_ratio", "advantages", "log_probs"):
        assert getattr(view, name).shape == (6, 12) and getattr(view, name).isfinite().all()
    assert not view.mask[0, :3].any() and not view.log_ratio[~view.mask].any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: batch.advantages > 0, "needs_policy=True"),
        (lambda batch: batch.log_ratio.sum(-1) > 0, r"returned \[2\].*keepdim=True"),
        (lambda batch: None, "returned NoneType"),
        (lambda batch: -batch.float_mask, "'bad' returned a negative or non-finite weight for 4"),
        (lambda batch: batch.float_mask / 0, "non-finite weight"),
    ],
)
def test_a_faulty_correction_is_named(function, message):
    register_correction("bad")(function)
    batch = from_ratios([[1.0, 1.0]] * 2)
    with pytest.raises(TimError, match=message):
        quietly(batch | {"advantages": torch.ones(2, 2), "log_probs": batch["old_log_probs"]}, {"bad": {}})


def test_dividing_by_an_empty_rows_length_is_harmless():
    register_correction("inverse_length")(lambda batch: 1 / batch.mask.sum(-1, keepdim=True))
    batch = from_ratios([[1.0, 1.0]] * 2) | {"mask": torch.tensor([[1, 1], [0, 0]])}
    assert quietly(batch, {"inverse_length": {}}).weights.tolist() == [[0.5, 0.5], [0, 0]]


def test_bad_registrations_are_refused():
    with pytest.raises(TimError, match=r"already registered by tim_plugin.corrections.tis"):
        register_correction("tis")(lambda batch: batch.mask)
    with pytest.raises(TimError, match="named parameters"):
        register_correction("loose")(lambda batch, **options: batch.mask)
    with pytest.raises(TimError, match="cannot be a config key"):
        register_correction("a.b")(lambda batch: batch.mask)


def test_a_loose_file_loads_once_as_windows_saves_it_and_shadows_nothing(tmp_path):
    source = "import tim_plugin\n@tim_plugin.register_correction('half')\ndef half(b): return b.float_mask / 2  # ½\n"
    path = tmp_path / "my plugins" / "json.py"
    path.parent.mkdir()
    path.write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    for _ in range(2):
        assert quietly(from_ratios([[1.0]]), {"half": {}}, plugins=[str(path)]).weights.item() == 0.5
    assert hasattr(sys.modules["json"], "loads")


def test_a_broken_installed_plugin_is_an_error(tmp_path, monkeypatch):
    info = tmp_path / "broken-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tim_plugin.plugins]\nbroken = broken_plugin\n")
    (tmp_path / "broken_plugin.py").write_text("1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    plugins._load_installed.cache_clear()
    with pytest.raises(TimError, match=r"installed plugin 'broken'.*ZeroDivisionError"):
        parse_config({})
