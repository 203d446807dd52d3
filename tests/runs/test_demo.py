"""`tim demo` as a user gets it: installed from a wheel or a git URL, and run away from the checkout."""

import ipaddress
import json
import os
import re
import shutil
import subprocess
from statistics import fmean

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.launcher import ROOT, launch, pip
from tests.training import captures

pytestmark = pytest.mark.slow
PRETRAINED = "distilbert/distilgpt2"
# Shows that every process took the plugin from the install under test, and not from this environment's editable one.
HIDE_CHECKOUT = """
import sys
sys.meta_path[:] = [f for f in sys.meta_path if "__editable___tim_plugin" not in getattr(f, "__module__", "")]
sys.path[:] = [path for path in sys.path if "__editable__.tim_plugin" not in path]
"""
FORK_WORKERS = (ROOT / "tests" / "shims" / "fork_server.py").read_text() + "install()"


@pytest.fixture
def source(tmp_path):
    """A git repository of the working tree."""
    folder = tmp_path / "source"
    for name in ("adapters", "hydra_plugins", "recipes", "tim_plugin"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        subprocess.run(["git", *identity, *command], cwd=folder, check=True)
    return folder


def demo(tmp_path, requirement, *arguments, prefix=(), startup=""):
    site, out = tmp_path / "site", tmp_path / "my demo"
    pip(tmp_path, "install", "--target", site, requirement)
    (site / "sitecustomize.py").write_text(HIDE_CHECKOUT + startup)
    command = [*prefix, site / "bin" / "tim", "demo", "--out", out, *arguments]
    printed = launch(command, tmp_path, os.environ | {"PYTHONPATH": str(site), "TIM_TEST_FOLDER": str(tmp_path)})
    assert str(site / "tim_plugin") in (out / "command.sh").read_text()
    assert (out / "demo.png").read_bytes().startswith(b"\x89PNG")
    return printed, [json.loads(line)["data"] for line in (out / "metrics.jsonl").read_text().splitlines()], out


def addresses(trace):
    found = re.findall(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"', trace)
    parsed = {ipaddress.ip_address(v4 or v6) for v4, v6 in found}
    return {getattr(address, "ipv4_mapped", None) or address for address in parsed}


@pytest.mark.parametrize(("count", "arguments"), [(15, ["--steps=15"]), pytest.param(30, [], marks=pytest.mark.sweep)])
def test_from_a_wheel_the_reward_rises(tmp_path, source, count, arguments):
    pip(tmp_path, "wheel", "--wheel-dir", tmp_path / "dist", source)
    output, steps, out = demo(tmp_path, next((tmp_path / "dist").iterdir()), *arguments, startup=FORK_WORKERS)
    rewards = [metrics["critic/score/mean"] for metrics in steps]
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.2
    # The server starts from random weights, so this stays small only if every sync lands.
    assert all(metrics["tim/k3"] < 0.01 for metrics in steps)
    assert [number for number, metrics in enumerate(steps, 1) if metrics["tim/guard/repairs"]] == [count // 2 + 1]
    assert "was lost on purpose. The guard found that" in output
    assert "tim | verdict: Healthy" in output
    assert "monitor" not in output
    assert f"step {count}/{count}" in output and "Reward went from" in output and "tim | trainer | tis(" in output
    assert "routing_replay: the engine's top 2 of 4" in output and "routing replay + FP32 head" in output
    assert ["routes" in record for record in captures(out / "captures")] == [True] * count * 16


def test_from_a_git_url_with_a_pretrained_model_nothing_leaves_loopback(tmp_path, source, monkeypatch):
    """No shim is loaded here, so Ray starts each worker as it does for a user."""
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    for loader in (AutoModelForCausalLM, AutoTokenizer):  # the download is the one thing that may leave
        loader.from_pretrained(PRETRAINED)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", trace, "-e", "trace=connect"]
    arguments = ["--model", PRETRAINED, "--steps", "2"]
    _, steps, _ = demo(tmp_path, f"git+{source.as_uri()}", *arguments, prefix=strace)

    assert len(steps) == 2
    for metrics in steps:
        assert metrics["actor/grad_norm"] > 0 and 0 < metrics["tim/k3"] < 0.1
        assert abs(metrics["tim/ppo_k1"]) < 1e-3  # no dropout
    text = trace.read_text()
    assert addresses(text) and all(address.is_loopback for address in addresses(text)), addresses(text)
    assert "htons(53)" not in text  # a resolver on loopback would pass a look-up on
