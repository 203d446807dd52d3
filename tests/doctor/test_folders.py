"""Output folders as runs leave them: captures among checkpoints and logs, and a dump for each rank."""

import gzip
import itertools
import os
import pickle

import numpy as np
import pytest
import torch

from tests.doctor.records import lines, noisy, save
from tim_plugin import TimError
from tim_plugin.doctor.readers import NoRowsError, pickles, read_rows

RECORDS = noisy(ragged=True, step=3)
CAPTURE = "step-0000003-20270101T090000-a1b2c3.jsonl"


def read(path):
    """The rows' contents in a fixed order, and the notes."""
    notes = []
    rows = [
        (
            row.step,
            row.token_ids.tolist(),
            row.mask.tolist(),
            row.rollout[row.mask].tolist(),
            row.trainer[row.mask].tolist(),
            row.advantage,
        )
        for row in read_rows(path, notes)
    ]
    return sorted(rows), notes


def as_rows(tmp_path, records):
    return read(save(tmp_path / "expected.txt", records))[0]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        torch.save(content, path)
    return path


@pytest.fixture
def run(tmp_path):
    """veRL's `trainer.default_local_dir` with a checkpoint, its logs and a record, but no capture."""
    folder = tmp_path / "run"
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    files = {
        "global_step_3/actor/model_world_size_1_rank_0.pt": model.state_dict(),
        "global_step_3/actor/optim_world_size_1_rank_0.pt": optimizer.state_dict(),
        "global_step_3/actor/extra_state_world_size_1_rank_0.pt": {"rng": {"numpy": np.random.get_state()}},
        "global_step_3/actor/huggingface/pytorch_model.bin": model.state_dict(),
        "global_step_3/data.pt": {"_snapshot": {"samples": 8}},
        "global_step_3/queue/unit_0.pkl": pickle.dumps({"id": "0", "blob": bytes(1 << 16)}, protocol=5),
        "latest_checkpointed_iteration.txt": b"3",
        "metrics.jsonl": lines([{"step": 1, "data": {"rollout_log_probs": -0.3}}]).encode(),
        "prompts.jsonl.gz": gzip.compress(lines([{"prompt": 'Explain "rollout_log_probs": [...]'}]).encode()),
    }
    for name, content in files.items():
        write(folder / name, content)
    return folder


@pytest.mark.parametrize("place", ["", "captures", "anomalies"])
def test_checkpoints_logs_and_the_record_are_passed_over_unread(run, tmp_path, monkeypatch, place):
    write(run / place / CAPTURE, lines(RECORDS).encode())
    whole = (run / "global_step_3/actor/model_world_size_1_rank_0.pt").read_bytes()
    write(run / "global_step_4/actor/model_world_size_1_rank_0.pt", whole[:5000])  # still being saved
    os.mkfifo(run / "pipe.jsonl")
    monkeypatch.setattr(pickles, "load", lambda file: pytest.fail(f"{file.name} was unpickled"))
    assert read(run) == (as_rows(tmp_path, RECORDS), [])


def test_the_command_reads_an_output_folder(tim, run):
    write(run / CAPTURE, lines(RECORDS).encode())
    code, result = tim("doctor", run)
    assert code == 0
    assert result["rows"] == len(RECORDS)


def test_nothing_to_read_is_an_error_of_its_own(run):
    for path in (run, run / "global_step_3" / "actor"):
        with pytest.raises(NoRowsError):
            read(path)
    write(run / "rollouts" / "1.jsonl", lines([{"input": "2+2", "output": "4"}]).encode())
    with pytest.raises(NoRowsError, match="rollout_data_dir"):
        read(run)


def saved(content, tmp_path):
    return write(tmp_path / "saved", content).read_bytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (CAPTURE, b"not JSON\n"),
        (CAPTURE, b'{"step": 3}\n'),
        (f"{CAPTURE}.gz", b"\x1f\x8b" + bytes(40)),
        ("renamed.jsonl", lines(RECORDS).encode()[9:]),
        ("renamed.jsonl", lines([{"run": "a header"}, *RECORDS]).encode()),
        ("tq_batch.pt", b"PK\x03\x04"),
        ("3.pt", {"format_version": 2, "rollout_id": 3, "samples": [torch.ones(999)]}),
        ("3_0.pt", {"rollout_id": 3, "rank": 0, "rollout_data": {"tokens": [torch.ones(999)]}}),
    ],
    ids=range(8),
)
def test_a_damaged_capture_or_dump_in_a_folder_is_an_error(run, tmp_path, name, content):
    write(run / "good.jsonl", lines(RECORDS).encode())
    write(run / name, content if isinstance(content, bytes) else saved(content, tmp_path)[:3000])
    with pytest.raises(TimError, match=name) as caught:
        read(run)
    assert not isinstance(caught.value, NoRowsError)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (CAPTURE, b""),
        ("zeros.jsonl", bytes(4096)),
        ("cut.jsonl", lines(RECORDS).encode()[:40]),
        ("cut.jsonl.gz", gzip.compress(lines(RECORDS).encode())[:30]),
        ("one-side.jsonl", lines([{"token_ids": [1], "mask": [1]}]).encode()),
        ("cut.pt", b"PK\x03\x04" + bytes(9)),
        ("cut.pkl", pickle.dumps({"format_version": 2, "rollout_id": 3})[:20]),
        ("3_0.pt", {"rollout_id": 3, "rollout_data": {"tokens": [[1, 2]], "loss_masks": [[1]]}}),
    ],
    ids=range(8),
)
def test_a_file_that_may_have_held_rows_gets_a_note(run, tmp_path, name, content):
    write(run / name, content)
    with pytest.raises(NoRowsError, match=name):
        read(run)
    write(run / "good.jsonl", lines(RECORDS).encode())
    rows, [note] = read(run)
    assert rows == as_rows(tmp_path, RECORDS)
    assert name in note


def part(values, total, padded, cp_rank, cp_size):
    """Spreads the response over the positions that predict it, pads, and keeps a chunk from each end."""
    spread = [None] * (total - len(values) - 1) + values + [None]
    spread += [None] * (padded - total + -padded % (2 * cp_size))
    chunks = np.array(spread, object).reshape(2 * cp_size, -1)
    return torch.tensor([value for value in [*chunks[cp_rank], *chunks[-1 - cp_rank]] if value is not None])


def dump_details(folder, records, tp=1, cp=1, dp=1, pp=1, padded=None, says_layout=True):
    """One step of Miles's `--dump-details`, with ranks in Megatron's order."""
    step = records[0]["step"]
    for rank, (stage, shard, cp_rank, _) in enumerate(itertools.product(*map(range, (pp, dp, cp, tp)))):
        held = records[shard::dp]
        data = {
            "tokens": [torch.tensor(record["token_ids"]) for record in held],
            "loss_masks": [torch.tensor(record["mask"][3:]) for record in held],
            "sample_indices": np.arange(len(records))[shard::dp],
        }
        if padded:
            data["max_seq_lens"] = [padded] * len(held)
        responses = {"rollout_log_probs": [record["rollout_log_probs"][3:] for record in held]}
        if stage == pp - 1:
            responses["log_probs"] = [record["trainer_log_probs"][3:] for record in held]
            responses["advantages"] = [[record["advantage"]] * sum(record["mask"]) for record in held]
        for name, rows in responses.items():
            data[name] = [part(row, len(row) + 3, padded or len(row) + 3, cp_rank, cp) for row in rows]
        layout = {"cp_rank": cp_rank, "cp_size": cp, "qkv_format": "bshd" if padded else "thd"} if says_layout else {}
        write(
            folder / f"train_data/{step}_{rank}.pt", {"rollout_id": step, "rank": rank, "rollout_data": data} | layout
        )
    samples = [{"tokens": record["token_ids"], "loss_mask": record["mask"][3:]} for record in records]
    write(folder / f"rollout_data/{step}.pt", {"rollout_id": step, "metadata": {}, "samples": samples})
    write(folder / "policy_loss_debug/rank_0_call_0.pt", {"rank": 0, "call": 0, "samples": [{"index": 0}]})
    write(folder / f"trajectory/{step}.jsonl", lines([{"sample_index": 0, "messages": []}]).encode())
    return folder


@pytest.mark.parametrize("says_layout", [True, False])
@pytest.mark.parametrize(
    "sizes",
    [{"tp": 2}, {"cp": 3}, {"cp": 4, "padded": 64}, {"tp": 2, "cp": 2, "dp": 2, "pp": 2}],
    ids=lambda sizes: "-".join(sizes),
)
def test_each_sample_of_miles_s_ranks_is_read_once_and_whole(tmp_path, sizes, says_layout):
    later = noisy(ragged=True, seed=1, step=10)
    for records in (RECORDS, later):
        dump_details(tmp_path / "details", records, says_layout=says_layout, **sizes)
    assert read(tmp_path / "details") == (as_rows(tmp_path, RECORDS + later), [])


def test_equal_samples_of_other_shards_steps_and_runs_are_no_copies(tmp_path):
    for name, step in (("a", 3), ("a", 4), ("b", 4)):
        dump_details(tmp_path / name, [RECORDS[0] | {"step": step}] * 4, tp=2, dp=2)
    assert [row[0] for row in read(tmp_path)[0]] == [3] * 4 + [4] * 8


@pytest.mark.parametrize("says_layout", [True, False])
def test_a_shard_that_lacks_a_context_parallel_part_is_left_out_with_a_note(tmp_path, says_layout):
    folder = dump_details(tmp_path / "details", RECORDS, cp=2, dp=2, says_layout=says_layout)
    (folder / "train_data/3_3.pt").unlink()
    rows, [note] = read(folder)
    assert rows == as_rows(tmp_path, RECORDS[::2])
    assert "3_2.pt" in note
    with pytest.raises(NoRowsError, match="context-parallel"):
        read(folder / "train_data/3_0.pt")
    with pytest.raises(NoRowsError, match="rollout dump"):
        read(folder / "rollout_data/3.pt")


def test_a_part_of_the_wrong_length_is_an_error(tmp_path):
    path = dump_details(tmp_path, RECORDS, cp=2) / "train_data/3_1.pt"
    dump = torch.load(path, weights_only=False)
    dump["rollout_data"]["log_probs"][4] = torch.zeros(99)
    torch.save(dump, path)
    with pytest.raises(TimError, match=r"3_1\.pt, sample 5: log_probs has 99"):
        read(tmp_path)
