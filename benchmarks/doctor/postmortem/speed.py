"""The time and memory of `tim doctor`, as a whole process, on large logs. Only their size matters here."""

import functools
import io
import itertools
import json
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from verl.utils.logger.aggregate_logger import concat_dict_to_str

from benchmarks.commands import process
from benchmarks.hardware import describe

_LEVELS = {
    "critic/score/mean": 0.6,
    "critic/rewards/mean": 0.6,
    "actor/entropy": 0.3,
    "response_length/mean": 900,
    "actor/grad_norm": 0.2,
    "training/rollout_probs_diff_mean": 0.003,
    "rollout_corr/k3_kl": 5e-4,
    "rollout_corr/kl": 5e-4,
}
_OTHER_METRICS = 80  # about as many as veRL logs beside those
_DISTINCT_STEPS = 997
_PREFIX = "\x1b[36m(TaskRunner pid=4242)\x1b[0m "
_CHATTER = "\x1b[36m(vLLMHttpServer pid=4343)\x1b[0m INFO Avg generation throughput: 2114.5 tokens/s, Running: 9 reqs\n"


def _steps(others: int = _OTHER_METRICS) -> list[dict[str, float]]:
    rng = random.Random(0)
    levels = _LEVELS | {f"timing_s/phase_{index}": 9.0 for index in range(others)}
    return [{name: level * rng.gauss(1, 0.03) for name, level in levels.items()} for _ in range(_DISTINCT_STEPS)]


def _numbered(texts: Sequence[str]) -> Iterator[tuple[int, str]]:
    return enumerate(itertools.cycle(texts), 1)


def _console(others: int = _OTHER_METRICS, chatter: int = 0) -> Iterator[bytes]:
    pairs = [concat_dict_to_str(metrics, 0).removeprefix("step:0") for metrics in _steps(others)]
    for step, text in _numbered(pairs):
        yield f"{_PREFIX}step:{step}{text}\n{_CHATTER * chatter}".encode()


def _file_logger() -> Iterator[bytes]:
    for step, data in _numbered([json.dumps(metrics, separators=(",", ":")) for metrics in _steps()]):
        yield f'{{"step":{step},"data":{data}}}\n'.encode()


def _csv() -> Iterator[bytes]:
    steps = _steps()
    yield f"_step,{','.join(steps[0])}\n".encode()
    for step, cells in _numbered([",".join(map(repr, metrics.values())) for metrics in steps]):
        yield f"{step},{cells}\n".encode()


def _record(event: Event) -> bytes:
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()


def _scalar(step: int, name: str, value: float) -> bytes:
    return _record(Event(wall_time=1.8e9, step=step, summary={"value": [{"tag": name, "simple_value": value}]}))


def _tensorboard() -> Iterator[bytes]:
    """TensorBoard's writer is slow, so the metrics that are not read repeat one step's events."""
    steps = _steps()
    others = b"".join(_scalar(1 << 15, name, value) for name, value in steps[0].items() if name not in _LEVELS)
    yield _record(Event(wall_time=1.8e9, file_version="brain.Event:2"))
    for step, metrics in enumerate(itertools.cycle(steps), 1):
        yield b"".join(_scalar(step, name, metrics[name]) for name in _LEVELS) + others


WRITERS: dict[str, Callable[[], Iterator[bytes]]] = {
    "console": _console,
    "console-chatter": functools.partial(_console, chatter=1000),
    "console-short-lines": functools.partial(_console, others=0),
    "file-logger": _file_logger,
    "csv": _csv,
    "tensorboard": _tensorboard,
}


def measure(names: Sequence[str], size: int) -> None:
    print(describe())
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, name)
            with path.open("wb") as file:
                for part in WRITERS[name]():
                    file.write(part)
                    if file.tell() >= size:
                        break
            print(f"{name}: {_timed(path)}", flush=True)


def _timed(path: Path) -> str:
    usage = process.measure(process.TIM, ["doctor", "--json", path, "--html", path.with_suffix(".html")])
    steps = json.loads(usage.output)["log"]["last_step"]
    return f"{steps:,} steps; {usage.seconds:.0f} s, {usage.cpu_seconds:.0f} s of CPU, {usage.peak_bytes / 1e6:.0f} MB"
