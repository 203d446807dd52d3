"""`tim probe --save` and `--baseline`."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch

from tests.align.models import tiny
from tim_plugin.cli import main
from tim_plugin.cli.prompts import read_prompts
from tim_plugin.data.baseline import read_baseline
from tim_plugin.doctor.regression import Verdict, compare_gaps
from tim_plugin.engine.sampler import Sampling
from tim_plugin.errors import TimError

FORMAT_1 = Path(__file__).with_name("baseline-1.json")


def gaps(seed, scale=1.0, sequences=64):
    """Heavy-tailed, and with a level of its own for each sequence."""
    generator = np.random.default_rng(seed)
    levels = generator.lognormal(0, 0.3, (sequences, 1))
    return (0.01 * scale * levels * np.abs(generator.standard_t(3, (sequences, 48)))).tolist()


def test_the_same_gaps_are_never_worse_and_twice_the_gaps_always_are():
    assert {compare_gaps(gaps(seed), gaps(seed + 100)).verdict for seed in range(20)} == {Verdict.NO_WORSE}
    assert {compare_gaps(gaps(seed), gaps(seed + 100, 2)).verdict for seed in range(20)} == {Verdict.WORSE}


@pytest.mark.parametrize("outlier", [30.0, np.nan])
def test_one_outlier_neither_fails_nor_hides_a_regression(outlier):
    spoilt = gaps(0)
    spoilt[3][5] = outlier
    assert compare_gaps(gaps(1), spoilt).verdict is Verdict.NO_WORSE
    assert compare_gaps(spoilt, gaps(1, 2)).verdict is Verdict.WORSE


def test_rare_large_errors_in_many_sequences_are_worse():
    spoilt = gaps(0)
    for row in spoilt[:14]:
        row[32] = 3.0
    result = compare_gaps(gaps(1), spoilt)
    assert result.interval[0] < 1.1
    assert result.verdict is Verdict.WORSE


def test_an_exact_baseline_allows_no_gap_and_too_little_evidence_is_said():
    exact = gaps(0, scale=0)
    assert compare_gaps(exact, exact).verdict is Verdict.NO_WORSE
    assert compare_gaps(exact, gaps(1, 1e-4)).verdict is Verdict.WORSE
    assert compare_gaps(gaps(0, sequences=16), gaps(1, 1.15, 16)).verdict is Verdict.UNDECIDED


@pytest.fixture
def probe(tmp_path, capsys):
    tiny("qwen3", torch.bfloat16).save_pretrained(tmp_path / "model")
    (tmp_path / "prompts").write_text("[5, 6, 7]\n[9]\n")

    def run(*options, model="model"):
        code = main(["probe", str(tmp_path / model), "--device", "cpu", *map(str, options)])
        return code, "".join(capsys.readouterr())

    assert run("--save", tmp_path / "saved", "--prompts", tmp_path / "prompts", "--max-new-tokens", 12)[0] == 0
    return run


def test_a_worse_engine_fails_the_gate_and_keeps_the_baseline(probe, tmp_path, monkeypatch):
    saved = tmp_path / "saved"
    before = saved.read_bytes()
    assert probe("--baseline", saved)[0] == 0
    draw = Sampling.draw_from
    monkeypatch.setattr(Sampling, "draw_from", lambda self, values, *rest: draw(self, values * 1.05, *rest))
    code, output = probe("--baseline", saved, "--save", saved)
    assert (code, "Against the baseline: worse" in output) == (1, True)
    assert saved.read_bytes() == before


def test_what_cannot_be_compared_is_refused(probe, tmp_path):
    saved = tmp_path / "saved"
    other = tiny("qwen3", torch.bfloat16)
    other.get_input_embeddings().weight.data *= 2
    other.save_pretrained(tmp_path / "other")
    (tmp_path / "later").write_text(json.dumps(json.loads(saved.read_text()) | {"version": 2}))
    for options, model, message in [
        (["--baseline", saved], "other", "saved for other weights"),
        (["--baseline", saved, "--top-k", 5], "model", "Leave out --top-k"),
        (["--baseline", tmp_path / "prompts"], "model", "is not a file of `tim probe --save`"),
        (["--baseline", tmp_path / "later"], "model", "version: Input should be 1"),
        (["--save", saved, "--sequences", 3], "model", "from 16 to 4096"),
    ]:
        code, output = probe(*options, model=model)
        assert (code, message in output) == (2, True), output


def test_a_file_of_format_1_opens_whole():
    stored = json.loads(FORMAT_1.read_text())
    assert read_baseline(FORMAT_1).model_dump() == stored


def test_verl_s_parquet_files_give_their_prompts(tmp_path):
    chat = [{"role": "user", "content": "2+2"}]
    pandas.DataFrame({"prompt": [chat] * 2, "images": [[b"\xff"]] * 2}).to_parquet(path := tmp_path / "a.parquet")
    assert list(read_prompts(path)) == [chat] * 2
    pandas.DataFrame({"answer": ["4"]}).to_parquet(path)
    with pytest.raises(TimError, match=r"row 1 has the keys \['answer'\]"):
        list(read_prompts(path))
    path.write_text("2+2")
    with pytest.raises(TimError, match="cannot read --prompts"):
        list(read_prompts(path))
