"""`tim doctor --step`, two runs side by side, checkpoints as they are saved, and `tim locate`."""

import copy
import json
import os
import random
import sys

import pytest
import torch

from tests.align.models import tiny, token_ids
from tests.doctor.records import causes, noisy, save
from tests.fixtures.doctor.system import Side, System
from tests.launcher import ROOT, launch
from tim_plugin import TimError
from tim_plugin.cli import main
from tim_plugin.doctor.advice import advise
from tim_plugin.doctor.rescore.models import load_reference
from tim_plugin.hf.loading import load_model
from tim_plugin.log import progress


def test_one_step(tmp_path, tim):
    path = save(tmp_path / "a.jsonl", noisy(step=1) + noisy(noise=0.4, step=2) + noisy(rows=3, step=3))
    assert [tim("doctor", path, "--step", step)[0] for step in (1, 2)] == [0, 1]
    assert tim("doctor", path, "--step", 3)[1]["rows"] == 3
    code, error = tim("doctor", path, "--step", 9)
    assert code == 2 and "no step 9" in error and "[1, 2, 3]" in error


def test_two_runs(tmp_path, tim, capsys):
    first = save(tmp_path / "a.jsonl", noisy(step=1, temperature=1.0))
    second = save(tmp_path / "b.jsonl", noisy(noise=0.2, step=1, temperature=1.0, quantization="fp8"))
    code, result = tim("doctor", first, second)
    assert code == 1 and result["differing"] == ["quantization"] and result["verdict"].startswith("The k3 of B is")
    assert [causes(run) for run in result["runs"]] == [[], ["precision"]]
    assert tim("doctor", first, first)[1]["verdict"].startswith("Neither gap")
    main(["doctor", str(first), str(second)])
    [line] = [line for line in capsys.readouterr().out.splitlines() if "<- differs" in line]
    assert line.split()[:3] == ["quantization", "None", "fp8"]
    assert "for one run" in tim("doctor", first, second, "--model", "m")[1]


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"])
def test_a_large_model_is_held_in_its_own_type_and_computes_in_float32(tmp_path, family, as_if_large):
    tiny(family, torch.bfloat16).save_pretrained(tmp_path)
    model = load_reference(str(tmp_path), [], "cpu", False).model
    logits = model(token_ids(), use_cache=False).logits
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(logits, load_model(tmp_path, torch.float32)(token_ids(), use_cache=False).logits)


def test_a_cause_is_found_with_a_16_bit_checkpoint(tmp_path, dense, tim, as_if_large):
    copy.deepcopy(dense.versions[-1]).bfloat16().save_pretrained(tmp_path / "model")
    records = System(dense, random.Random(0), rows=8, tokens=24, engine=Side(temperature=0.8)).run()
    result = tim("doctor", save(tmp_path / "a.jsonl", records), "--model", tmp_path / "model")[1]
    assert [(each["cause"], each["side"], each["tested"]) for each in result["findings"]] == [
        ("temperature", "engine", True)
    ]


SAVE_SHARDS = """
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from tests.align.models import tiny
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager
dist.init_process_group("gloo")
model = fully_shard(tiny(vocab_size=97), mesh=dist.init_device_mesh("cpu", (2,)))
FSDPCheckpointManager(model, checkpoint_config={"save_contents": ["model"]}).save_checkpoint("global_step_1/actor")
"""


@pytest.mark.slow
def test_a_checkpoint_that_two_ranks_of_verl_saved(tmp_path, capsys):
    (tmp_path / "save.py").write_text(SAVE_SHARDS)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "VERL_PLATFORM": "cpu"}
    launch([*command, "--nproc-per-node=2", "save.py"], tmp_path, environment)
    folder = tmp_path / "global_step_1"
    for name in (folder, folder / "actor"):
        torch.testing.assert_close(load_model(name, "auto").state_dict(), tiny(vocab_size=97).state_dict())
    tiny(vocab_size=97).save_pretrained(tmp_path / "whole")
    (tmp_path / "prompts").write_text("[5, 6, 7]")
    options = ["--prompts", str(tmp_path / "prompts"), "--sequences=2", "--max-new-tokens=4"]
    tables = []
    for name in (folder, tmp_path / "whole"):
        assert main(["probe", str(name), *options]) == 0
        tables.append(capsys.readouterr().out.split("\n\n")[1])
    assert tables[0] == tables[1]
    shard = folder / "actor" / "model_world_size_2_rank_1.pt"
    torch.save({"weight": print}, shard)
    with pytest.raises(TimError, match=r"cannot read .*rank_1\.pt as tensors"):
        load_model(folder, "auto")
    shard.unlink()
    with pytest.raises(TimError, match=r"lacks model_world_size_2_rank_1\.pt"):
        load_model(folder, "auto")


def test_locate(tmp_path, tim):
    model = tiny("llama", torch.bfloat16)
    model.save_pretrained(tmp_path / "trainer")
    model.model.layers[2].mlp.up_proj.weight.data *= 1.05
    model.save_pretrained(tmp_path / "engine")
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps(token_ids().tolist()))
    options = "--prompts", prompts, "--sequences", 2, "--max-new-tokens", 4
    assert tim("locate", tmp_path / "trainer", "--trainer-dtype", "float32", *options)[0] == 0
    code, result = tim("locate", tmp_path / "engine", tmp_path / "trainer", *options)
    assert (code, result["module"]) == (1, "model.layers.2.mlp.up_proj")
    code, error = tim("locate", tmp_path / "engine", "--capture", save(tmp_path / "a.jsonl", noisy()))
    assert code == 2 and "the models have 96 tokens" in error


def test_work_that_lasts_shows_its_progress_on_stderr(capsys, monkeypatch):
    assert list(progress(range(3), "Reading", "row")) == [0, 1, 2] and capsys.readouterr() == ("", "")
    monkeypatch.setattr("tim_plugin.log._QUIET_SECONDS", 0)
    list(progress(range(3), "Reading", "row"))
    output = capsys.readouterr()
    assert "Reading" in output.err and not output.out


@pytest.mark.parametrize(
    ("k3", "is_moe", "words"),
    [
        ({"none": 1e-2, "FP32 head": 1e-3}, False, "on FP32 head: k3 falls from 1.0e-02 to 1.0e-03"),
        ({"none": 1e-3, "FP32 head": 9e-4}, False, "on FP32 head: k3 is 9.0e-04, which is no gain"),
        ({"none": 1e-3, "FP32 head, trainer only": 9e-4}, True, "also turns on routing replay"),
        (
            {"none": 3e-3, "routing replay": 4e-4, "FP32 head": 3e-3, "routing replay + FP32 head": 5e-4},
            True,
            "on FP32 head and routing replay: k3 falls from 3.0e-03 to 5.0e-04",
        ),
    ],
)
def test_the_probe_s_advice_follows_from_what_it_measured(k3, is_moe, words):
    assert words in " ".join(advise(k3, is_moe))
