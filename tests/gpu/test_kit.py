"""The GPU kit on the CPU, at toy sizes: every part passes, a planted fault fails it, and the command says which."""

import json
import os
import platform
import subprocess
import sys
import zipfile
from functools import partial
from importlib.metadata import version

import pytest
import torch

from benchmarks.gpu import driver, exact_model, wheels
from benchmarks.gpu.part import run_steps
from benchmarks.gpu.parts import PARTS, corrections, head, routing
from benchmarks.gpu.sheet import Sheet
from benchmarks.meters import peak_bytes
from tests.fixtures.accuracy import error
from tests.fixtures.shapes import SIZES
from tim_plugin.align.routing import RouteReplay, _Recompute
from tim_plugin.engine.graphs import Graphs
from tim_plugin.exact.backends import cpu
from tim_plugin.guard.weights import sums


def entries_of(step):
    entries = []
    step(Sheet("cpu", entries.append))
    return entries


def failures(entries):
    return {entry["name"]: entry for entry in entries if entry["status"] == "failed"}


@pytest.mark.parametrize("part", PARTS)
def test_each_part_passes_and_is_timed_beside_the_stock_path(part):
    entries = entries_of(partial(run_steps, part))
    assert not failures(entries)
    assert sum(entry["status"] == "passed" for entry in entries) >= 5
    assert part == "odd_sizes" or any("milliseconds" in entry and entry["ratios"] for entry in entries)
    if part == "dense":
        targets = [(entry["target"], entry["met"]) for entry in entries if "target" in entry]
        assert targets == [("at most 1.1", None), ("at least 7000", None)]


def test_a_missed_target_is_reported_and_fails_nothing():
    entries = []
    sheet = Sheet("cuda", entries.append)
    sheet.target("slow", 1.2, most=1.1), sheet.target("few", 6000, least=7000), sheet.target("quick", 1.0, most=1.1)
    assert [entry["met"] for entry in entries] == [False, False, True] and not failures(entries)


def spoil(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs), *args))


def follow_the_batch(_, x, *args):
    """One step of rounding, in small batches alone."""
    if len(x) < 10:
        args[-1].copy_(args[-1].nextafter(args[-1] * 2))


FAULTS = {
    "one wrong element": ("kernels", cpu, "matmul", lambda _, *args: args[-1][-1, -1].add_(9), "matmul, up: error"),
    "a NaN": ("odd_sizes", cpu, "norm", lambda _, *args: args[-1][0, 0].fill_(torch.nan), "check_rows"),
    "a batch-dependent kernel": ("kernels", cpu, "norm", follow_the_batch, "RMSNorm: values that change"),
    "a batch-dependent model": ("dense", cpu, "attention", follow_the_batch, "log-probs that differ in training"),
    "an invariant, wrong kernel": ("moe", cpu, "pointwise", lambda _, *args: args[-1].mul_(1.2), "logits: error"),
    "rounded logits": ("head", head, "fp32_linear", lambda out, *_: out.bfloat16().float(), "torch.bfloat16, whole"),
    "ignored routes": ("routing", RouteReplay, "override", lambda _, *args: args[-1], "given routes: error of the"),
    "a blind checksum": ("fingerprint", sums, "hashes", lambda out, *_: out * 0, "one flipped bit"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_its_check(fault, monkeypatch):
    part, owner, name, change, check = FAULTS[fault]
    spoil(monkeypatch, owner, name, change)
    monkeypatch.setattr(Sheet, "time", lambda _, name, arms, *rest: dict.fromkeys(arms, 1.0))
    assert any(name.startswith(check) for name in failures(entries_of(partial(run_steps, part))))


def test_a_backward_pass_that_forgets_its_routes_fails(monkeypatch):
    monkeypatch.setattr(_Recompute, "override", lambda _, index, live: live)
    assert len(failures(entries_of(routing.checkpointing))) == 2


def test_weights_that_are_a_thousandth_off_fail(monkeypatch):
    spoil(monkeypatch, corrections, "correct", lambda result, *_: (result.weights.mul_(1.001), result)[1])
    assert len(failures(entries_of(corrections.accuracy))) == 4


@pytest.mark.parametrize("step", [exact_model.equality_with_graphs, exact_model.rollout_speed_with_graphs])
def test_the_steps_for_graphs_pass_only_while_graphs_are_used(step, monkeypatch, recwarn):
    def run(sheet):
        step(sheet, exact_model.Pair(sheet, SIZES["cpu"].moe))

    monkeypatch.setattr(Graphs, "_capture", lambda _, decode: decode)
    entries = entries_of(run)
    assert not failures(entries) and entries[-1]["name"].startswith("graphs stayed in use")
    monkeypatch.setattr(Graphs, "_capture", lambda _, decode: lambda: decode() + 1)
    with pytest.raises(RuntimeError, match="gave up on CUDA graphs"):
        entries_of(run)


def test_a_step_that_raises_is_recorded_and_the_next_runs(monkeypatch):
    monkeypatch.setattr(
        corrections, "STEPS", {"divide": lambda _: 1 / 0, "next": lambda sheet: sheet.holds("ran", True)}
    )
    first, second = entries_of(partial(run_steps, "corrections"))
    assert first["status"] == "failed" and "ZeroDivisionError" in first["error"] and second["status"] == "passed"


def test_a_nan_passes_neither_a_limit_nor_a_control():
    value = error(torch.tensor([1.0, torch.nan]), torch.ones(2))
    entries = entries_of(lambda sheet: (sheet.at_most("limit", value, 1), sheet.above("control", value, 1)))
    assert len(failures(entries)) == 2 and json.dumps(entries, allow_nan=False)


def kit(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu", *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=wheels.ROOT, env=environment, capture_output=True, text=True)


def test_commands_add_to_one_file_that_says_where_they_ran(tmp_path, monkeypatch):
    out = tmp_path / "results.json"
    result = kit("--toy", "--out", out, "corrections")
    assert result.returncode == 0 and "NOT A GPU RUN" in result.stdout, result.stderr
    assert driver.run(["head"], True, out, 0, str(tmp_path)) == 1
    monkeypatch.setattr(sys, "executable", "false")
    assert driver.run(["moe"], True, out, 60, str(tmp_path)) == 1
    found = json.loads(out.read_text())
    assert found["machine"]["gpu"] is False and found["machine"]["torch"] == version("torch")
    assert {name: (part["status"], part["error"]) for name, part in found["parts"].items()} == {
        "corrections": ("passed", None),
        "head": ("failed", "it was stopped after 0 s"),
        "moe": ("failed", "its process ended with code 1"),
    }
    monkeypatch.setattr(driver, "describe", lambda: "another processor")
    with pytest.raises(SystemExit, match="Name another file"):
        driver.run(["head"], True, out, 0, str(tmp_path))


def test_a_failed_check_fails_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert driver.run(["odd_sizes"], True, tmp_path / "results.json", 300, str(tmp_path)) == 1
    part = json.loads((tmp_path / "results.json").read_text())["parts"]["odd_sizes"]
    assert part["status"] == "failed" and "cannot build" in part["entries"][0]["error"]


def test_without_a_gpu_the_command_fails_and_writes_nothing(tmp_path):
    result = kit("--out", tmp_path / "results.json")
    assert result.returncode == 1 and "finds no GPU" in result.stderr and not list(tmp_path.iterdir())


def test_only_this_pythons_wheels_are_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(wheels, "WHEELS", tmp_path)
    for python, module in ((platform.python_version().rpartition(".")[0], "ours.py"), ("3.0", "theirs.py")):
        (folder := tmp_path / f"{python}-{platform.machine()}").mkdir()
        with zipfile.ZipFile(folder / "some.whl", "w") as wheel:
            wheel.writestr(module, "")
    wheels.unpack(site := tmp_path / "site")
    assert {path.name for path in site.iterdir()} == {"ours.py", "tim_adapters", "tim_recipes"}
    assert (site / "tim_recipes" / "exact.yaml").is_file()
    assert any(each.startswith("pydantic") for each in wheels.needed())
    assert not any(each.startswith(("torch", "numpy")) for each in wheels.needed())


def test_the_memory_meter_counts_what_is_alive_at_once():
    held = torch.ones(1 << 20, dtype=torch.uint8)
    assert peak_bytes(lambda: [held.clone(), held.clone()], "cpu") == 2 << 20
    assert peak_bytes(lambda: [len(held.clone()), len(held.clone())], "cpu") == 1 << 20
    assert peak_bytes(lambda: held.view(2, -1), "cpu") == 0
