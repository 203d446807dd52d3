"""The trainer's driver, on its CPU, at the full size: the guard's batch check, captures, and corrections there.

python -m benchmarks.cost.driver
"""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

from benchmarks.cost import batches
from benchmarks.cost.workload import WORKLOADS, Cost, Growth, Workload
from benchmarks.hardware import describe
from benchmarks.meters import medians, peak_resident_bytes, seconds
from tests.fixtures.traffic import count
from tim_plugin import TimConfig, correct
from tim_plugin.data.capture import CaptureWriter
from tim_plugin.data.record import RecordWriter
from tim_plugin.data.rollouts import Rollouts, padded
from tim_plugin.data.routes import RouteLayout
from tim_plugin.data.run_info import RunInfo
from tim_plugin.guard.alarms import Guard
from tim_plugin.run import Run
from tim_plugin.step.packed import correct_shard

Call = Callable[[], object]
# A gap at which M2PO has to drop tokens, and a fifth of them are above its threshold.
_LARGE_NOISE = 0.3
# Padded, the whole batch would take veRL's function 8 GB.
_PEER_SHARE = 8
_CAPTURE = TimConfig.model_validate({}).capture


def _config(correction: str) -> TimConfig:
    return TimConfig.model_validate({"corrections": {correction: {}}, "guard": "none"})


def _weigh(rollouts: Rollouts, correction: str) -> Call:
    run = Run(_config(correction), RunInfo(1.0), "tokens", ".", writes=False)
    return lambda: (run.before_update(replace(rollouts), 1), run.end_step())


def _check(rollouts: Rollouts) -> Call:
    assert rollouts.old_log_probs is not None
    guard = Guard(False, RunInfo(1.0), None, RecordWriter(None))
    return functools.partial(guard.check_batch, rollouts, rollouts.old_log_probs, rollouts.real_rows)


def _capture(rollouts: Rollouts, layout: RouteLayout, budget: int | None) -> Callable[[], int]:
    """Of the first rows. It returns the file's size."""
    held = batches.routes(layout, max(map(len, rollouts.token_ids)))
    rollouts = replace(
        rollouts,
        load_routes=lambda rows: [held[: len(rollouts.token_ids[row])].clone() for row in rows],
        route_bytes=layout.token_bytes,
    )

    def write() -> int:
        with tempfile.TemporaryDirectory() as folder:
            writer = CaptureWriter(Path(folder), step_bytes=budget)
            writer.write_rows(1, rollouts, rollouts.old_log_probs, list(range(_CAPTURE.sequences)))
            writer.wait(600)
            return writer.path(1).stat().st_size

    return write


def _time(call: Call) -> float:
    return medians({"": call}, 3)[""]


def costs(workload: Workload) -> list[Cost]:
    rollouts = batches.rollouts(workload)
    basis = "measured at full size; bytes are torch's alone"
    rollouts.measured = correct_shard(_config("tis"), rollouts)[1]
    report = _weigh(rollouts, "tis")
    check = _check(rollouts)
    write = _capture(rollouts, workload.layout, _CAPTURE.step_bytes)
    return [
        Cost("driver: audits and metrics", _time(report), peak_resident_bytes(report), count(report).moved, basis),
        Cost("driver: the guard's batch check", _time(check), peak_resident_bytes(check), count(check).moved, basis),
        Cost("driver: a capture", _time(write), peak_resident_bytes(write), write(), "measured, on its thread", True),
    ]


def growth() -> list[Growth]:
    """From a tenth of the workload's batch to all of it."""
    whole, found = WORKLOADS[0], []
    tenth = replace(whole, sampled=whole.sampled // 10)
    for what, usual in {"rows": replace(tenth, rows=410), "length": replace(tenth, longest=3277)}.items():
        both = [batches.rollouts(each, _LARGE_NOISE) for each in (usual, whole)]
        for name in ("tis", "m2po"):
            found.append(Growth(f"driver: {name}", what, "s", *(_time(_weigh(each, name)) for each in both)))
        found.append(Growth("driver: batch check", what, "s", *(_time(_check(each)) for each in both)))
    writes = [_capture(each, whole.layout, _CAPTURE.step_bytes) for each in both]
    return [*found, Growth("driver: a capture", "length", "s", *map(_time, writes))]


def main() -> None:
    workload, table = WORKLOADS[0], []
    rollouts = batches.rollouts(workload, _LARGE_NOISE)
    print(f"{describe()}\n{workload.rows:,} rows of up to {workload.longest:,} tokens, {sum(rollouts.lengths):,} real")

    def measure(name: str, call: Call, times: int = 1) -> None:
        table.append([name, times * _time(call), times * peak_resident_bytes(call) / 1e9])

    for name in ("tis", "m2po"):
        measure(f"{name}, packed as in the driver", _weigh(rollouts, name))
    assert rollouts.old_log_probs is not None
    columns = rollouts.old_log_probs, rollouts.rollout_log_probs, rollouts.mask
    old, rollout, mask = (padded(list(rows), workload.longest) for rows in columns)
    for name in ("tis", "m2po"):
        call = functools.partial(correct, _config(name), rollout_log_probs=rollout, old_log_probs=old, mask=mask)
        measure(f"{name}, padded, through correct()", call)
    some = (each[: workload.rows // _PEER_SHARE] for each in (old, rollout, mask))
    call = functools.partial(compute_rollout_correction_and_rejection_mask, *some, rollout_is="token")
    measure(f"veRL's TIS, padded ({_PEER_SHARE} times that for 1/{_PEER_SHARE} of the rows)", call, _PEER_SHARE)
    print(tabulate(table, ["", "seconds", "GB at the peak"], floatfmt=".3g"))

    longest = batches.rollouts(replace(workload, rows=16, sampled=16 * workload.longest))
    layout, table = RouteLayout(tuple(range(60)), 60, experts=384, top_k=8), []
    for name, budget in {"the default budget": _CAPTURE.step_bytes, "no budget": None}.items():
        write = _capture(longest, layout, budget)
        table.append([name, write() / 1e6, seconds(write)])
    print(tabulate(table, ["capture of 16 longest rows, 384 experts", "MB", "seconds"], floatfmt=".3g"))


if __name__ == "__main__":
    main()
