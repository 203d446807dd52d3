"""slime's train dumps, and veRL's `tq_batch.pt` and `DataProto` files."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from tim_plugin.doctor.readers import pickles
from tim_plugin.doctor.readers.json_lines import Entry
from tim_plugin.doctor.rows import MAX_TOKENS, Array
from tim_plugin.errors import TimError

_BOTH = {"rollout_log_probs": "rollout_log_probs", "advantage": "advantages"}
_SLIME = {"token_ids": "tokens", "mask": "loss_masks", "trainer_log_probs": "log_probs", **_BOTH}
_VERL = {"token_ids": "input_ids", "mask": "response_mask", "trainer_log_probs": "old_log_probs", **_BOTH}
_ATTENDED = "attention_mask"


def read(path: Path, file: IO[bytes]) -> Iterator[Entry]:
    try:
        samples, names, facts = _recognise(pickles.load(file), path)
        for number, sample in enumerate(samples, 1):
            where = f"{path}, sample {number}"
            yield _record(sample, names, where) | facts, where, names
    except TimError:
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise TimError(f"{path} is damaged, or is not a dump of slime or veRL: {error!r:.200}") from None


def _recognise(dump: object, path: Path) -> tuple[Iterator[Mapping[str, object]], dict[str, str], dict[str, object]]:
    wanted = [*_VERL.values(), _ATTENDED]
    if isinstance(dump, pickles.Inert) and dump.name == "DataProto":
        batch, _, meta = dump.state
        if not isinstance(batch, bytes):
            raise TimError(f"{path} was saved with VERL_DATAPROTO_SERIALIZATION_METHOD=numpy. Save it without that")
        facts = {"temperature": meta.get("temperature"), "step": meta.get("global_steps")}
        return _by_row(pickles.columns(pickles.load(io.BytesIO(batch)), wanted), path), _VERL, facts
    if isinstance(dump, dict) and "tensordict" in dump:
        return _by_row(pickles.columns(dump["tensordict"], wanted), path), _VERL, {"step": dump.get("global_steps")}
    if isinstance(dump, dict) and "samples" in dump:
        return iter(dump["samples"]), _SLIME, {"step": dump.get("rollout_id")}
    if isinstance(dump, dict) and "rollout_data" in dump:  # before format_version 2
        data = {name: dump["rollout_data"].get(name) for name in _SLIME.values()}
        return _by_row(data, path), _SLIME, {"step": dump.get("rollout_id")}
    raise TimError(f"{path} is a pickle, but not slime's train dump, veRL's tq_batch.pt or a DataProto")


def _by_row(columns: Mapping[str, Any], path: Path) -> Iterator[dict[str, object]]:
    columns = {name: values for name, values in columns.items() if values is not None}
    counts = {name: len(values) for name, values in columns.items()}
    if len(set(counts.values())) != 1:
        raise TimError(f"{path}: expected token ids, a mask and log-probs for the same samples, and found {counts}")
    for index in range(max(counts.values())):
        yield {name: values[index] for name, values in columns.items()}


def _record(sample: Mapping[str, object], names: Mapping[str, str], where: str) -> dict[str, object]:
    """The ids cover the prompt too, and all else only the response."""

    def array(name: str) -> Array | None:
        values = pickles.tensor(sample.get(name))
        if values is None:
            return None
        if not isinstance(values, Tensor | list) or (isinstance(values, Tensor) and values.dim() != 1):
            raise TimError(f"{where}: {name} is not a list or tensor with one value for each token")
        if len(values) > MAX_TOKENS:
            raise TimError(f"{where}: {name} has {len(values)} entries, and the limit is {MAX_TOKENS}")
        return values.double().numpy() if isinstance(values, Tensor) else np.fromiter(values, np.float64)

    record = {key: values for key, name in names.items() if (values := array(name)) is not None}
    for key in ("token_ids", "mask", "rollout_log_probs"):
        if key not in record:
            raise TimError(f"{where}: {names[key]} is missing")
    ids, mask = record.pop("token_ids"), record["mask"]
    for key, values in record.items():
        if len(values) != len(mask) or len(values) > len(ids):
            raise TimError(
                f"{where}: {names[key]} has {len(values)} entries, for a response of {len(mask)} in {len(ids)} tokens"
            )
    advantages, attended = record.pop("advantage", None), array(_ATTENDED)
    real = slice(None) if attended is None else attended == 1
    record = {key: np.pad(values, (len(ids) - len(mask), 0))[real] for key, values in record.items()}
    advantage = float(advantages[mask == 1].mean()) if advantages is not None and (mask == 1).any() else None
    return {**record, "token_ids": ids[real], "advantage": advantage}
