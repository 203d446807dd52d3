"""veRL's logs in each format, as they are found after a run."""

import gzip
import math
import sys

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

from tests.doctor import logs
from tests.doctor.logs import K3, LED, console, console_text, history, order, renamed, wandb_chart
from tim_plugin.doctor.logs import events, log_file, read_log, text

WRITERS = [console, logs.file_logger, logs.tensorboard, logs.wandb_history]
RAY = "\x1b[36m(TaskRunner pid=71)\x1b[0m "


def values(curve):
    return dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))


def column(steps, name):
    return pytest.approx({step: row[name] for step, row in steps.items()})


@pytest.mark.parametrize("write", [*WRITERS, lambda path, steps: wandb_chart(path, ("a - b, c", steps))])
def test_each_format_gives_the_logged_values_and_the_same_timeline(tim, tmp_path, write):
    steps = history()
    path = write(tmp_path / "anything", steps)
    curves = read_log(path).curves
    assert values(curves.mismatch.curve) == column(steps, K3)
    assert values(curves.length) == column(steps, "response_length/mean")
    assert values(curves.grad_norm) == column(steps, "actor/grad_norm")
    for source in (path, tmp_path):
        code, result = tim("doctor", source)
        assert (code, order(result)) == (1, LED)


@pytest.mark.parametrize(
    "save",
    [
        lambda line: f"{RAY}{line}\r\n",
        lambda line: f" 0: \x1b[36m(TaskRunner pid=7, ip=10.0.0.1)\x1b[0m{line}\x1b[0m\n",
        lambda line: f"\rTraining Progress:  5%|▌ | 3/60 [00:10<03:10,  3.3s/it]{line}\n\r",
        lambda line: f"{RAY}{line}\x1b[32m [repeated 2x across cluster]\x1b[0m\n",
        lambda line: f"[2026-01-01 03:00:00] INFO - {line}\n{line}\n",
        lambda line: f"{line}\n{line.split(' - ')[0]} - val-core/gsm8k/acc/mean@1:0.5\n",
    ],
    ids=["ray and crlf", "srun --label", "tqdm", "repeated", "twice", "validation"],
)
@pytest.mark.parametrize(
    "encode", [str.encode, lambda log: gzip.compress(log.encode()), lambda log: log.encode("utf-16")]
)
def test_a_console_log_as_it_was_saved(tmp_path, save, encode):
    steps = {step: {K3: row[K3], "critic/score/mean": row["critic/score/mean"]} for step, row in history().items()}
    lines = console_text(steps).splitlines()
    (tmp_path / "log").write_bytes(encode("{'trainer': 1}\n" + "".join(map(save, lines))))
    log = read_log(tmp_path / "log")
    assert values(log.curves.reward) == column(steps, "critic/score/mean")
    assert values(log.curves.mismatch.curve) == column(steps, K3)
    assert log.curves.restarts == ()


@pytest.mark.parametrize("rest", ["\n", f"{RAY}Sampling 5\n", "", "\0\0\0\n"])
def test_a_line_torn_at_any_place_gives_no_wrong_value(tmp_path, rest):
    steps = history(last=12)
    lines = console_text(steps).splitlines(keepends=True)
    value_start = lines[8].index(K3) + len(K3) + 1
    for cut in range(value_start, lines[8].index(" ", value_start)):
        (tmp_path / "log").write_text("".join([*lines[:8], lines[8][:cut] + rest, *(RAY + line for line in lines[9:])]))
        curves = read_log(tmp_path / "log").curves
        assert values(curves.mismatch.curve) == column({step: steps[step] for step in steps if step != 9}, K3)
        assert values(curves.entropy) == column(steps, "actor/entropy")


def test_lines_that_span_blocks_or_come_late_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_PART", 3)
    steps = history()
    lines = console_text(steps).splitlines(keepends=True)
    (tmp_path / "log").write_text("".join([*lines[:9], *lines[10:], lines[9], lines[3]]))
    assert values(read_log(tmp_path / "log").curves.mismatch.curve) == column(steps, K3)


@pytest.mark.parametrize("write", WRITERS)
def test_a_resume_replaces_all_later_steps_and_files_go_by_their_numbers(tim, tmp_path, write):
    second = history(41, 50, rise=99, turn=99, seed=1)
    third = history(21, 35, rise=99, turn=99, seed=2)
    for job, steps in ((998, history()), (999, second), (1000, third)):
        write(tmp_path / f"slurm-{job}.out", steps)
    curves = read_log(tmp_path).curves
    assert values(curves.reward) == column(history(last=20) | third, "critic/score/mean")
    assert curves.restarts == (21, 41)


def test_a_collapse_that_a_resume_replaced_is_noted(tim, tmp_path):
    (tmp_path / "log").write_text(console_text(history()) + console_text(history(21, 35, 99, 99, seed=1)))
    code, result = tim("doctor", tmp_path / "log")
    assert (code, result["timeline"]["turned_at"]) == (0, None)
    assert any("turned at step 40" in note for note in result["notes"])


@pytest.mark.parametrize("name", ["tim/k3", "mismatch/mismatch_k3_kl", "mismatch/mismatch_kl", "rollout_corr/kl"])
def test_other_names(tim, tmp_path, name):
    steps = renamed(renamed(history(), K3, name), "actor/entropy", "actor/entropy_loss")
    result = tim("doctor", console(tmp_path / "log", renamed(steps, "critic/score/mean", "critic/rewards/mean")))[1]
    assert order(result) == LED
    assert result["log"]["mismatch"]["metric"] == name
    assert result["log"]["steps"]["entropy"] == 60


def test_a_name_that_changes_at_a_resume_makes_one_curve(tmp_path):
    steps = history()
    mixed = steps | renamed(history(last=25), K3, "mismatch/mismatch_k3_kl")
    assert values(read_log(console(tmp_path / "log", mixed)).curves.mismatch.curve) == column(steps, K3)


@pytest.mark.parametrize("write", WRITERS[:3])
def test_a_value_that_is_not_finite_is_kept_as_such(tmp_path, write):
    steps = history(last=4)
    steps[2]["actor/grad_norm"] = np.float64("nan")
    steps[3]["actor/grad_norm"] = math.inf
    grad_norm = read_log(write(tmp_path / "log", steps)).curves.grad_norm
    assert np.isinf(grad_norm.values).tolist() == [False, True, True, False]


def test_charts_of_one_metric_each_make_one_run_with_its_resume(tim, tmp_path):
    first = history(last=35, rise=22, seed=1)
    for index, name in enumerate([K3, "critic/score/mean", "timing_s/save_checkpoint"]):
        wandb_chart(tmp_path / f"wandb_export_{index}.csv", ("run", history(21)), ("run", first), names=[name])
    assert order(tim("doctor", tmp_path)[1]) == LED


def test_a_chart_of_two_runs_needs_a_choice(tim, tmp_path):
    path = wandb_chart(tmp_path / "chart.csv", ("bf16", history()), ("fp16", history(rise=50)))
    assert "'bf16', 'fp16'. Choose one with --run" in tim("doctor", path)[1]
    assert "has no run 'fp8'" in tim("doctor", path, "--run", "fp8")[1]
    assert tim("doctor", path, "--run", "fp16")[1]["timeline"]["mismatch"] == "followed"


def test_a_folder_of_two_runs_is_refused(tim, tmp_path):
    for seed in (0, 1):
        logs.tensorboard(tmp_path / f"run{seed}", history(seed=seed))
    assert "holds 2 runs" in tim("doctor", tmp_path)[1]


def test_of_several_formats_the_most_complete_is_read(tim, tmp_path):
    logs.file_logger(tmp_path / "metrics.jsonl", history(51))
    logs.tensorboard(tmp_path / "tensorboard_log", history())
    (tmp_path / "job.err").write_text("local_global_step_folder: /gone/global_step_25\n")
    (tmp_path / "1.jsonl").write_text('{"input": "step:1 - actor/entropy:9 - ", "output": "4", "step": 1}\n')
    result = tim("doctor", tmp_path)[1]
    assert result["log"]["format"] == "TensorBoard events"
    assert order(result) == LED | {"resume_from": 25}


@pytest.mark.parametrize("write", WRITERS)
def test_a_file_that_is_cut_short_costs_its_end(tmp_path, write):
    steps = history()
    path = write(tmp_path / "log", steps)
    path = next(path.iterdir()) if path.is_dir() else path
    whole = path.read_bytes()
    for cut in range(1, 330, 7):
        path.write_bytes(whole[:-cut])
        found = values(read_log(path).curves.mismatch.curve)
        assert len(found) >= 57
        assert found == column({step: steps[step] for step in found}, K3)


def test_a_gzip_file_that_is_cut_short_keeps_its_start(tmp_path):
    packed = gzip.compress(console_text(history(last=400)).encode())
    (tmp_path / "log.gz").write_bytes(packed[: len(packed) // 2])
    log = read_log(tmp_path / "log.gz")
    assert 100 < len(log.curves.reward) < 250
    assert "cut short" in log.notes[0]


def test_a_damaged_event_is_left_out_with_a_note(tmp_path):
    [path] = logs.tensorboard(tmp_path, history()).iterdir()
    data = bytearray(path.read_bytes())
    data[data.index(K3.encode()) + len(K3) + 4] ^= 0x40
    path.write_bytes(data)
    log = read_log(path)
    assert log.curves.mismatch.curve.steps.tolist() == list(range(2, 61))
    assert "damaged" in log.notes[0]


def test_events_across_blocks_and_beside_text_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "_BLOCK", 500)
    with SummaryWriter(tmp_path) as writer:
        for step in range(40):
            writer.add_scalar(K3, step / 8, step, new_style=step % 2 == 0)
            writer.add_text("actor/entropy", "x" * 30 * step, step)
    log = read_log(tmp_path)
    assert values(log.curves.mismatch.curve) == {step: step / 8 for step in range(40)}
    assert (len(log.curves.entropy), log.notes) == (0, [])


def test_without_tensorboard_the_error_names_it(tim, tmp_path, monkeypatch):
    logs.tensorboard(tmp_path, history(last=1))
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    assert "pip install tensorboard" in tim("doctor", tmp_path)[1]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("Traceback (most recent call last):\n", "has no line like `step:1 - name:value`"),
        ("", "has no line like"),
        ("step:1 - train/loss:0.5\n", "logs no training step with critic/score/mean"),
        ("Wall time,Step,Value\n1,1,1\n", "logs no training step with critic/score/mean"),
        ("Relative Time,run - actor/entropy\n0.5,1\n", "Export the chart with Step"),
        ("Step;actor/entropy\n1;0,5\n", "line 2: 'actor/entropy' is '0,5'"),
        ("Step,actor/entropy\n1.5,1\n", "line 2: the step is 1.5"),
        ('{"step":1,"data":{"actor/entropy":[1]}}\n', "line 1: actor/entropy is [1]"),
        ('{"step":1,"data":' + "[" * 100_000, "recursion limit"),
        ("step:1 - " + "x" * (18 << 20), "a line of more than 16 MiB"),
    ],
    ids=range(10),
)
def test_unusable_input_names_the_cause(tim, tmp_path, content, words):
    (tmp_path / "log").write_text(content)
    code, error = tim("doctor", tmp_path / "log")
    assert code == 2
    assert words in error


def test_limits_of_size(tim, tmp_path, monkeypatch):
    with console(tmp_path / "large", history()).open("ab") as file:
        file.truncate(log_file.MAX_BYTES + 1)
    assert "larger than 8 GiB" in tim("doctor", tmp_path / "large")[1]
    (tmp_path / "large").unlink()
    monkeypatch.setattr(log_file, "MAX_STEPS", 59)
    assert "more than 59 steps" in tim("doctor", console(tmp_path / "log", history()))[1]
