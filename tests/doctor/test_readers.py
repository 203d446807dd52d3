import gzip
import json
import math
import os
import pickle

import numpy as np
import pytest
import torch

from tests.doctor.records import causes, lines, noisy, save
from tim_plugin import TimError
from tim_plugin.data.capture import write_capture
from tim_plugin.data.route_codec import encode_routes
from tim_plugin.doctor.evidence import captures
from tim_plugin.doctor.readers import NoRowsError, json_lines, read_rows

RECORDS = noisy(ragged=True, step=3)
TEXT = lines(RECORDS)
SIDES = ("rollout_log_probs", "trainer_log_probs")


@pytest.fixture
def clean(tim, tmp_path):
    return tim("doctor", save(tmp_path / "clean.jsonl", RECORDS))


def changed(**fields):
    return lines({**record, **{key: change(record[key]) for key, change in fields.items()}} for record in RECORDS)


def test_the_metrics_equal_a_float64_reference_however_the_file_is_cut_into_blocks(tim, tmp_path, monkeypatch):
    pairs = [
        (t - r, record["advantage"])
        for record in RECORDS
        for r, t in zip(*(record[side][3:] for side in SIDES), strict=True)
    ]
    shifts = [-math.expm1(d) * advantage for d, advantage in pairs]
    expected = {
        "tim/k1": -np.mean([d for d, _ in pairs]),
        "tim/k3": np.mean([math.exp(d) - 1 - d for d, _ in pairs]),
        "tim/abs_diff_max": max(abs(d) for d, _ in pairs),
        "tim/experimental/sign_imbalance": sum(shifts) / sum(map(abs, shifts)),
        "tim/experimental/contribution_total_negative": np.mean([math.expm1(d) for d, a in pairs if a == -1]),
    }
    for block in (1, 4000, 1 << 20):
        monkeypatch.setattr(captures, "_BLOCK_BYTES", block)
        code, result = tim("doctor", save(tmp_path / "capture.jsonl", RECORDS))
        assert (code, result["healthy"], result["findings"]) == (0, True, [])
        assert {name: result["metrics"][name] for name in expected} == pytest.approx(expected, rel=1e-9)


SAVED = {
    "bom": b"\xef\xbb\xbf" + TEXT.encode(),
    "utf-16": TEXT.encode("utf-16"),
    "joined with boms": "".join(f"\ufeff{line}\n" for line in TEXT.splitlines()).encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "blank lines": ("\n" + TEXT.replace("\n", "\n \n\n")).encode(),
    "no last newline": TEXT.rstrip().encode(),
    "python's nan": TEXT.replace("null", "NaN").encode(),
    "python's infinity": TEXT.replace("null", "-Infinity").encode(),
    "boolean masks": changed(mask=lambda mask: list(map(bool, mask))).encode(),
    "floats for integers": changed(token_ids=lambda ids: list(map(float, ids)), step=float).encode(),
    "unknown keys": lines({**record, "reward": {"a": [1]}} for record in RECORDS).encode(),
    "gzip under any name": gzip.compress(TEXT.encode()),
    "one json list": json.dumps(RECORDS, indent=2).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tim, tmp_path, clean, form):
    (tmp_path / "saved").write_bytes(SAVED[form])
    assert tim("doctor", tmp_path / "saved") == clean


def test_a_folder_reads_like_its_files_joined(tim, tmp_path, clean):
    folder = tmp_path / "captures"
    folder.mkdir()
    write_capture(folder / "a.jsonl", RECORDS[:3])
    write_capture(folder / "b.jsonl.gz", RECORDS[3:])
    assert json.loads(gzip.decompress((folder / "b.jsonl.gz").read_bytes()).splitlines()[0]) == RECORDS[3]
    (folder / ".c.jsonl.partial").write_text("{")
    (folder / "notes.txt").write_text("not a capture")
    (folder / "run" / "anomalies").mkdir(parents=True)
    write_capture(folder / "run" / "anomalies" / "d.jsonl", RECORDS[:2])
    assert tim("doctor", folder) == clean
    assert tim("doctor", folder / "run")[1]["rows"] == 2


@pytest.mark.parametrize("cut", [1, 2, 13, 40, 200])
def test_a_torn_last_line_costs_only_that_line(tim, tmp_path, clean, cut):
    (tmp_path / "torn").write_text(TEXT + TEXT[:cut])
    code, result = tim("doctor", tmp_path / "torn")
    assert (code, result["metrics"]) == (0, clean[1]["metrics"])
    assert "line 9 is cut short" in result["notes"][0]


def test_a_torn_gzip_file_keeps_its_whole_lines(tim, tmp_path, clean):
    (tmp_path / "torn").write_bytes(gzip.compress(TEXT.encode()) + gzip.compress(TEXT.encode())[:60])
    code, result = tim("doctor", tmp_path / "torn")
    assert (code, result["metrics"]) == (0, clean[1]["metrics"])
    assert "cut short after line 8" in result["notes"][0]


GOOD = {"token_ids": [5, 9, 7], "mask": [0, 1, 1], SIDES[0]: [None, -0.3, -0.7], SIDES[1]: [None, -0.3, -0.7]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"mask": None}, "mask is missing"),
        ({"mask": [0, 1]}, "mask has 2 entries for 3 token ids"),
        ({"mask": [0, 2, 1]}, "mask[1] is 2; expected 0 or 1"),
        ({"token_ids": "5 9 7"}, "token_ids is '5 9 7'; expected a list"),
        ({"token_ids": [5, -100, 7]}, "token_ids[1] is -100"),
        ({"token_ids": [5, 9, 10**400]}, "token_ids[2] is 1000"),
        ({"token_ids": [[5], [9], [7]]}, "token_ids[0] is [5]"),
        ({SIDES[0]: [None, "low", -1]}, "rollout_log_probs[1] is 'low'"),
        ({SIDES[1]: [None, -1, 0.7]}, "trainer_log_probs[2] is 0.7; expected a log-prob"),
        ({"temperature": "hot"}, "temperature is 'hot'"),
        ({"advantage": "1"}, "advantage is '1'"),
        ({"advantage": -math.inf}, "advantage is -inf; expected one finite number"),
        ({"sync_verified": -math.inf}, "sync_verified is -inf; expected a number from 0 to 1"),
        ({"top_p": 90}, "top_p is 90"),
        ({"step": 1.5}, "step is 1.5"),
        ({"weight_versions": [1]}, "weight_versions has 1 entries"),
        ({"format": 3}, "format is 3"),
        ('{"token_ids": [5,', "is not JSON"),
        pytest.param("[" * 100_000, "is not JSON: recursion limit", id="nesting"),
        ("7", "expected a JSON object"),
        ('{"input": "2+2", "output": "4"}', "holds only text"),
    ],
)
def test_an_unusable_line_is_named_with_its_field(tim, tmp_path, line, message):
    path = tmp_path / "bad.jsonl"
    path.write_text(f"{json.dumps(GOOD)}\n\n{line if isinstance(line, str) else json.dumps(GOOD | line)}\n{TEXT}")
    code, error = tim("doctor", path)
    assert code == 2 and f"{path}, line 3" in error and message in error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no trajectory"),
        (lines([GOOD | {"mask": [0, 0, 0]}]).encode(), "no trajectory"),
        (lines([GOOD | {SIDES[1]: None}]).encode(), "trainer_log_probs is missing"),
        (bytes(range(1, 256)), "line 1 is not JSON"),
        (b"\x1f\x8b" + bytes(40), "gzip data is damaged"),
        (b"PK\x03\x04 and no more", "is damaged"),
        (pickle.dumps({"weights": 1}), "not slime's train dump"),
    ],
    ids=range(7),
)
def test_an_unusable_file_is_refused(tim, tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    code, error = tim("doctor", tmp_path / "bad")
    assert code == 2 and message in error


def test_missing_files_and_overlong_lines_are_refused(tim, tmp_path, monkeypatch):
    assert "No such file" in tim("doctor", tmp_path / "absent")[1]
    assert "holds no capture" in tim("doctor", tmp_path)[1]
    monkeypatch.setattr("tim_plugin.doctor.rows.MAX_TOKENS", 26)
    assert "27 entries, and the limit is 26" in tim("doctor", save(tmp_path / "long", noisy()))[1]
    monkeypatch.setattr(json_lines, "MAX_LINE", 50)
    assert "line 1 is longer than" in tim("doctor", save(tmp_path / "long", RECORDS))[1]


def test_a_row_of_131_thousand_tokens_opens_with_its_routes(tim, tmp_path, monkeypatch):
    """Routes of 8 layers against an eighth of the limit: the proportions of a model of 64."""
    monkeypatch.setattr(json_lines, "MAX_LINE", 1 << 24)
    routes = encode_routes(torch.ones(131_072, 8, 8, dtype=torch.int16))
    write_capture(tmp_path / "long.jsonl", noisy(1, 131_069, routes=routes))
    assert len(routes) > json_lines.MAX_LINE and tim("doctor", tmp_path / "long.jsonl")[0] == 0


@pytest.mark.parametrize("encode", [str.encode, lambda text: gzip.compress(text.encode("utf-16"))], ids=range(2))
def test_large_routes_stay_in_the_file_until_they_are_needed(tmp_path, encode):
    routes = torch.randint(384, (len(RECORDS), 27, 60, 8), dtype=torch.int16)
    text = lines(record | {"routes": encode_routes(each)} for record, each in zip(RECORDS, routes, strict=True))
    (tmp_path / "capture").write_bytes(encode(text.replace("\n", "\r\n")))
    rows = list(read_rows(tmp_path / "capture", []))
    assert not any(isinstance(row.routes, str) for row in rows)
    assert torch.stack([row.read_routes() for row in rows]).equal(routes)
    (tmp_path / "capture").unlink()
    with pytest.raises(TimError, match="line 2 cannot be read again"):
        rows[1].read_routes()


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_nan_or_infinity_under_the_mask_is_a_finding_and_no_error(tim, tmp_path, value):
    records = noisy()
    records[2][SIDES[0]][5], records[4][SIDES[0]][6] = value, -9999
    code, result = tim("doctor", save(tmp_path / "nan", records))
    assert (code, causes(result), result["metrics"]["tim/non_finite_ratio"]) == (1, ["non_finite"], 2 / 192)
    assert "line 3, token 5" in result["findings"][0]["evidence"]


def responses(key):
    if key == "advantage":
        return [torch.full((len(record["mask"]) - 3,), record[key]) for record in RECORDS]
    return [torch.tensor(record[key][3:]) for record in RECORDS]


IDS = [torch.tensor(record["token_ids"]) for record in RECORDS]
COLUMNS = [responses(key) for key in ("mask", *SIDES, "advantage")]
VERL = dict(zip(["response_mask", "rollout_log_probs", "old_log_probs", "advantages"], COLUMNS, strict=True))
SLIME = dict(
    zip(["tokens", "loss_masks", "rollout_log_probs", "log_probs", "advantages"], [IDS, *COLUMNS], strict=True)
)


def nemo(path):
    def padded(values):
        return [[value or 0 for value in values] + [0] * (30 - len(values))]

    names = {
        "token_ids": "token_ids",
        "token_loss_mask": "mask",
        "generation_logprobs": SIDES[0],
        "prev_logprobs": SIDES[1],
    }
    rows = [
        {name: padded(record[key]) for name, key in names.items()}
        | {"advantages": [[record["advantage"]] * 30], "input_lengths": [len(record["mask"])], "content": [["hi"]]}
        for record in RECORDS
    ]
    save(path, rows)


def slime(path):
    samples = [dict(zip(SLIME, row, strict=True)) for row in zip(*SLIME.values(), strict=True)]
    torch.save({"format_version": 2, "rollout_id": 3, "rank": 0, "samples": samples, "dp_shards": []}, path)


def older_slime(path):
    torch.save({"rollout_id": 3, "rank": 0, "rollout_data": SLIME}, path)


def tq_batch(path):
    from tensordict import NonTensorData, NonTensorStack, TensorDict

    nested = {k: torch.nested.as_nested_tensor(v, layout=torch.jagged) for k, v in (VERL | {"input_ids": IDS}).items()}
    extra = NonTensorStack(*(NonTensorData({"turns": np.arange(2)}) for _ in IDS))
    torch.save({"tensordict": TensorDict(nested | {"extra_fields": extra}, len(IDS)), "global_steps": 3}, path)


def padded_data_proto(**meta):
    from verl import DataProto

    def padded(rows, left=0):
        return torch.nn.functional.pad(torch.nn.utils.rnn.pad_sequence(rows, True), (left, 0))

    tensors = {name: padded(rows) for name, rows in VERL.items()}
    tensors |= {"input_ids": padded(IDS, 2), "attention_mask": padded(list(map(torch.ones_like, IDS)), 2)}
    return DataProto.from_dict(tensors, {"uid": np.array(["u"] * len(IDS), object)}, {"temperature": 1.0} | meta)


def jagged_data_proto(**meta):
    from tensordict import TensorDict
    from verl import DataProto

    nested = {k: torch.nested.as_nested_tensor(v, layout=torch.jagged) for k, v in (VERL | {"input_ids": IDS}).items()}
    return DataProto(TensorDict(nested, len(IDS)), meta_info=meta)


def data_proto(path):
    padded_data_proto().save_to_disk(path)


@pytest.mark.parametrize("write", [nemo, slime, older_slime, tq_batch, data_proto])
def test_other_frameworks_dumps_read_like_the_same_capture(tim, tmp_path, clean, write):
    write(tmp_path / "dump")
    assert tim("doctor", tmp_path / "dump") == clean


@pytest.mark.parametrize("method", ["torch", "numpy"])
@pytest.mark.parametrize("make", [padded_data_proto, jagged_data_proto])
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_data_proto_is_read_however_it_was_saved(tmp_path, monkeypatch, protocol, make, method):
    monkeypatch.setenv("VERL_DATAPROTO_SERIALIZATION_METHOD", method)
    batch = make(global_steps=np.int64(3), temperature=np.float32(0.5), code=MakesAFolder(tmp_path / "ran"))
    torch.save(batch, tmp_path / "a.pt", pickle_protocol=protocol)
    (tmp_path / "b.pkl").write_bytes(pickle.dumps(batch, protocol))
    rows = list(read_rows(tmp_path, []))
    for row, record in zip(rows, RECORDS * 2, strict=True):
        assert row.token_ids.tolist() == record["token_ids"]
        assert row.rollout[row.mask].tolist() == record["rollout_log_probs"][3:]
        assert row.trainer[row.mask].tolist() == record["trainer_log_probs"][3:]
        assert row.step == 3
        assert row.info.temperature == 0.5
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("write", "name"), [(nemo, "a.jsonl"), (slime, "a.pt"), (older_slime, "a.pt"), (tq_batch, "a.pt")]
)
def test_a_dump_is_found_in_a_folder_by_its_content(tmp_path, write, name):
    write(tmp_path / name)
    assert [row.token_ids.tolist() for row in read_rows(tmp_path, [])] == [record["token_ids"] for record in RECORDS]


def test_a_data_proto_without_the_engine_s_log_probs_has_no_rows(tmp_path):
    torch.save(padded_data_proto().select(["input_ids", "response_mask"]), tmp_path / "prompts.pt")
    with pytest.raises(NoRowsError, match="rollout_log_probs is missing"):
        list(read_rows(tmp_path / "prompts.pt", []))


def test_a_dump_s_errors_use_its_own_names(tim, tmp_path):
    torch.save({"rollout_data": SLIME | {"log_probs": [row[:1] for row in SLIME["log_probs"]]}}, tmp_path / "dump")
    assert "sample 1: log_probs has 1 entries" in tim("doctor", tmp_path / "dump")[1]


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_a_pickle_runs(tim, tmp_path, clean):
    marker = tmp_path / "ran"
    torch.save({"rollout_data": SLIME, "metadata": MakesAFolder(marker)}, tmp_path / "dump")
    (tmp_path / "plain").write_bytes(pickle.dumps(MakesAFolder(marker)))
    assert tim("doctor", tmp_path / "dump") == clean
    assert tim("doctor", tmp_path / "plain")[0] == 2
    assert not marker.exists()
    torch.load(tmp_path / "dump", weights_only=False)
    assert marker.exists(), "an ordinary load would have run it"


def test_nemo_rl_s_padding_is_cut_off_where_whole_numbers_have_a_point(tmp_path):
    nemo(tmp_path / "dump")
    save(
        tmp_path / "dump", [json.loads(line, parse_int=float) for line in (tmp_path / "dump").read_text().splitlines()]
    )
    rows = read_rows(tmp_path / "dump", [])
    assert [row.token_ids.tolist() for row in rows] == [record["token_ids"] for record in RECORDS]
