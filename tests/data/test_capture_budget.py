import json
import math

import pytest
import torch

from tim_plugin import TimError
from tim_plugin.config import parse_config
from tim_plugin.data.capture_budget import fit
from tim_plugin.data.passthrough import Audit
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.data.route_codec import decode_routes
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor.readers import read_rows
from tim_plugin.run import Run

LAYERS, TOP_K = 60, 8


def batch(rows=16, tokens=200, loaded=None):
    """Ids, versions and log-probs that take as many digits as any do, and routes as for 384 experts."""
    generator = torch.Generator().manual_seed(0)
    rollout = -(torch.rand(rows, tokens - 1, generator=generator) + 0.1) * 1e-3

    def load_routes(wanted):
        if loaded is not None:
            loaded.extend(wanted)
        return [torch.full((tokens, LAYERS, TOP_K), row, dtype=torch.int16) for row in wanted]

    return Rollouts(
        list(map(str, range(rows))),
        list(torch.full((rows, tokens), 151_000)),
        [1] * rows,
        torch.ones(rows, tokens - 1),
        rollout,
        rollout * 1.001,
        torch.ones(rows, tokens - 1),
        [Audit(None, [(1, tokens, 12_345)])] * rows,
        12_345,
        load_routes,
        route_bytes=LAYERS * TOP_K * 2,
    )


def train(folder, steps, rollouts, **capture):
    config = parse_config({"guard": "none", "capture": {"dir": str(folder), **capture}})
    run = Run(config, RunInfo(1.0), "tokens", folder)
    for step in steps:
        run.before_update(rollouts, step)
        assert run.end_step()["tim/capture_failures"] == 0
        run.close()
    return sorted(folder.glob("*.jsonl"))


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("budget", "rows", "routed", "said"),
    [
        (None, 16, 16, ""),
        (5_000_000, 16, 16, ""),
        (1_100_000, 16, 3, "has 16 of 16 rows, and routes for 3, to fit tim.capture.step_bytes, which is 1.1MB"),
        (100_000, 6, 0, "has 6 of 16 rows, and routes for 0"),
    ],
)
def test_routes_go_first_and_then_rows(tmp_path, capsys, budget, rows, routed, said):
    loaded = []
    path, _ = train(tmp_path, [1, 2], batch(loaded=loaded), step_bytes=budget)
    written, log = records(path), capsys.readouterr().err
    assert path.stat().st_size <= (budget or math.inf) and len(written) == rows
    assert sum("routes" in record for record in written) == routed == len(loaded) / 2
    for record, row in zip(written, read_rows(path, []), strict=True):
        assert row.is_replayed and ("routes" in record) != record.get("routes_omitted", False)
        assert "routes" not in record or (decode_routes(record["routes"]) == int(record["id"])).all()
    assert said in log and len(log.splitlines()) == bool(said)


def test_a_row_that_is_larger_than_the_budget_is_still_written(tmp_path):
    [path] = train(tmp_path, [1], batch(), step_bytes=1)
    assert len(records(path)) == 1


def test_the_rows_that_stay_are_a_uniform_sample(tmp_path):
    paths = train(tmp_path, range(1, 61), batch(tokens=4), step_bytes=3000)
    assert len({record["id"] for path in paths for record in records(path)}) == 16


def test_the_default_holds_rows_of_32k_tokens_with_384_experts_to_128_mb():
    rollouts = batch(tokens=32_768)
    share = fit(rollouts, range(16), parse_config({}).capture.step_bytes)
    assert (len(share.rows), len(share.routed)) == (16, 2)


def test_a_full_folder_loses_routes_and_then_steps_and_nothing_is_deleted(tmp_path, capsys):
    rollouts, settings = batch(rows=2, tokens=20), {"total_bytes": "400kB"}
    earlier = {path: path.read_bytes() for path in train(tmp_path, range(1, 4), rollouts, **settings)}
    assert not capsys.readouterr().err
    paths = train(tmp_path, range(4, 301), rollouts, **settings)  # a resumed run counts what is there
    assert all(path.read_bytes() == data for path, data in earlier.items())
    assert ["routes" in records(path)[0] for path in paths] == [True] * 4 + [False] * (len(paths) - 4)
    assert 400_000 < sum(path.stat().st_size for path in paths) < 440_000
    steps = torch.tensor([records(path)[0]["step"] for path in paths]).diff()
    assert steps.equal(steps.sort().values) and steps[0] == 1 and steps[-1] >= 32
    log = capsys.readouterr().err
    assert "From step 5, captures are written without routes" in log and "one capture in 2 is written" in log
    assert len(log.splitlines()) < 12


def test_captures_resume_once_the_user_has_made_room(tmp_path):
    (old := tmp_path / "step-0000001-old.jsonl").write_bytes(bytes(1_001_000))
    config = parse_config({"guard": "none", "capture": {"dir": str(tmp_path), "total_bytes": 10**6}})
    run = Run(config, RunInfo(1.0), "tokens", tmp_path)
    old.unlink()
    for step in (2, 3, 4):
        run.before_update(batch(rows=2, tokens=20), step)
        run.end_step()
        run.close()
    written = [records(path)[0] for path in sorted(tmp_path.glob("step-*"))]
    assert [(record["step"], "routes" in record) for record in written] == [(3, False), (4, True)]


@pytest.mark.parametrize(("given", "size"), [("64MB", 64e6), ("1.5 GiB", 1.5 * 2**30), (2e9, 2e9), ("500", 500)])
def test_sizes_as_people_type_them(given, size):
    assert parse_config({"capture": {"total_bytes": given}}).capture.total_bytes == size


@pytest.mark.parametrize("given", ["lots", "64 parsecs", 0, -1, True, math.inf, math.nan, [1]])
def test_what_is_no_size_is_refused_by_its_key(given):
    with pytest.raises(TimError, match=r"tim\.capture\.step_bytes"):
        parse_config({"capture": {"step_bytes": given}})
