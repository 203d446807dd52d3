import json
import math
import signal
import subprocess
import sys
import threading

import pytest

from tim_plugin import TimError, Trajectory
from tim_plugin.data.capture import CaptureWriter, capture_record

RECORD = capture_record(Trajectory([5, 9, 7], [0, 1, 1], [0.0, -0.28, math.nan]), [0.0, -math.inf, -0.83], step=1)
WRITER = """
import os, resource, signal, sys
from tim_plugin.data.capture import CaptureWriter
writer = CaptureWriter(sys.argv[1])
def write(step, records):
    writer.write(step, records)
    writer.wait()
write(1, [{"step": 1}])
"""


def read(folder):
    return [[json.loads(line) for line in path.read_text().splitlines()] for path in sorted(folder.glob("*.jsonl"))]


def test_values_that_are_not_finite_become_null():
    assert RECORD["rollout_log_probs"] == [None, -0.28, None]
    assert RECORD["trainer_log_probs"] == [None, None, -0.83]


def test_a_resumed_run_overwrites_nothing(tmp_path):
    for _ in range(2):
        writer = CaptureWriter(str(tmp_path))
        writer.write(1, [RECORD])
        assert writer.wait()
    assert read(tmp_path) == [[RECORD], [RECORD]]


def test_a_disk_that_fills_costs_only_that_capture(tmp_path):
    """The kernel refuses the write part of the way through, as it does on a full disk."""
    script = f"""{WRITER}
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
write(2, [{{"ids": list(range(1000))}}] * 10)
write(3, [{{"step": 3, "failures": writer.failures}}])
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True, stderr=subprocess.STDOUT)
    assert "capture of step 2 was not written" in output
    assert read(tmp_path) == [[{"step": 1}], [{"step": 3, "failures": 1}]]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_run_killed_while_writing_leaves_only_whole_captures(tmp_path):
    script = f"""{WRITER}
def records():
    yield from [{{"ids": list(range(1000))}}] * 10
    os.kill(os.getpid(), signal.SIGKILL)
write(2, records())
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    assert next(tmp_path.glob(".*.partial")).stat().st_size > 0
    assert read(tmp_path) == [[{"step": 1}]]


def test_a_stalled_write_does_not_hold_up_the_next_step(tmp_path, capsys):
    release = threading.Event()
    writer = CaptureWriter(str(tmp_path))
    writer.write(1, (RECORD for _ in range(1) if release.wait()))
    writer.write(2, [RECORD])
    release.set()
    assert writer.wait()
    assert "step 2 was not written" in capsys.readouterr().err
    assert read(tmp_path) == [[RECORD]]


def test_a_folder_that_cannot_exist_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TimError, match=r"cannot write to tim.capture.dir.*Not a directory"):
        CaptureWriter(str(tmp_path / "file" / "captures"))
