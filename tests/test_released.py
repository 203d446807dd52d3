"""What programs and files from the first release rely on."""

import json
import pkgutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

import tim_plugin
from tim_plugin.cli import main
from tim_plugin.data.route_codec import decode_routes, encode_routes

# Written by commit 1c77250, in the first step of `tim demo`.
CAPTURE = Path(__file__).with_name("data") / "capture-format-1.jsonl"
ROOT_NAMES = (
    "Batch Result TimConfig TimError TimWarning Trajectory __version__ correct generate make_exact record_routes "
    "register_correction register_loss replay_routes score self_test use_fp32_lm_head format_ranking rank_corrections"
)
# tests/adapters/trl imports tim_adapters.trl.GRPOTrainer, where TRL is installed.
PATHS = [
    *(f"tim_plugin.{name}" for name in ROOT_NAMES.split()),
    "tim_plugin.cli.main",
    "tim_plugin.cli.demo",
    "tim_plugin.engine.sampler.Sampling",
    "tim_plugin.engine.scheduler.Request",
    "tim_plugin.engine.scheduler.Scheduler",
    "tim_adapters.slime.correct",
]


@pytest.mark.parametrize("path", PATHS)
def test_each_path_imports(path):
    assert pkgutil.resolve_name(path)


def test_a_star_import_gives_each_name_in_a_fresh_process():
    assert set(ROOT_NAMES.split()) <= set(tim_plugin.__all__)
    code = f"from tim_plugin import *; {ROOT_NAMES.replace(' ', ', ')}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_each_entry_point_loads():
    loaded = {(each.group, each.name) for each in distribution("tim-plugin").entry_points if each.load()}
    groups = ("console_scripts", "verl.plugins", "vllm.general_plugins", "sglang.srt.plugins")
    assert loaded >= {(group, "tim") for group in groups}


def test_a_capture_of_format_1_opens_whole(capsys):
    records = [json.loads(line) for line in CAPTURE.read_text().splitlines()]
    assert main(["doctor", str(CAPTURE), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    pairs = (zip(record["rollout_log_probs"], record["trainer_log_probs"], strict=True) for record in records)
    gaps = [abs(trainer - rollout) for row in pairs for rollout, trainer in row if rollout is not None]
    assert report["healthy"] and report["metrics"]["tim/abs_diff_mean"] == pytest.approx(sum(gaps) / len(gaps))
    for record in records:
        routes = decode_routes(record["routes"])
        assert routes.shape == (len(record["token_ids"]), 2, 2) and decode_routes(encode_routes(routes)).equal(routes)
