"""The train dumps of slime and Miles, and veRL's `tq_batch.pt` and `DataProto` files."""

import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from tim_plugin.doctor.readers import pickles, ranks, samples
from tim_plugin.doctor.readers.errors import NoRowsError
from tim_plugin.doctor.readers.json_lines import Entry
from tim_plugin.doctor.readers.samples import SLIME, VERL

_VERL_COLUMNS = (*VERL.values(), samples.ATTENDED)


def read(path: Path, file: IO[bytes]) -> Iterator[Entry]:
    with samples.reading(path):
        dump = pickles.load(file)
        keys = dump.keys() if isinstance(dump, dict) else ()
        if isinstance(dump, pickles.Inert) and dump.name == "DataProto":
            batch, _, meta = dump.state
            rows = samples.by_row(_data_proto_columns(batch), VERL, path)
            yield from _entries(rows, VERL, path, step=meta.get("global_steps"), temperature=meta.get("temperature"))
        elif "tensordict" in keys:
            rows = samples.by_row(pickles.columns(dump["tensordict"], _VERL_COLUMNS), VERL, path)
            yield from _entries(rows, VERL, path, step=dump.get("global_steps"))
        elif "rollout_data" in keys:
            yield from ranks.read_alone(path, dump)
        elif "samples" in keys and dump["samples"] and "loss_mask" in dump["samples"][0]:
            raise NoRowsError(f"{path} is a rollout dump, with no trainer's log-probs. Pass the train_data beside it")
        elif "samples" in keys:
            yield from _entries(dump["samples"], SLIME, path, step=dump.get("rollout_id"))
        else:
            raise NoRowsError(f"{path} is a pickle, but not slime's train dump, veRL's tq_batch.pt or a DataProto")


def _entries(
    rows: Iterable[Mapping[str, object]], names: Mapping[str, str], path: Path, **facts: object
) -> Iterator[Entry]:
    facts = {key: pickles.plain(value) for key, value in facts.items()}
    for number, sample in enumerate(rows, 1):
        where = f"{path}, sample {number}"
        yield samples.record(sample, names, where) | facts, where, names


def _data_proto_columns(batch: Any) -> dict[str, object]:
    """A DataProto pickles its TensorDict as the bytes of a `torch.save` file, or else as numpy arrays."""
    if isinstance(batch, tuple):  # VERL_DATAPROTO_SERIALIZATION_METHOD=numpy
        _, _, entries = batch
        return {name: _from_numpy(entries[name]) for name in _VERL_COLUMNS if name in entries}
    if batch is None:
        tensordict = None
    else:
        tensordict = pickles.load(io.BytesIO(pickles.as_bytes(batch)))
    return {} if tensordict is None else pickles.columns(tensordict, _VERL_COLUMNS)


def _from_numpy(entry: tuple[Any, ...]) -> Tensor | list[Any]:
    """An entry is a type, a shape and bytes; or for a nested tensor, a layout and such an entry for each row."""
    if len(entry) == 2:
        return [_from_numpy(row) for row in entry[1]]
    dtype, size, data = entry
    return torch.tensor(pickles.tensor(data)).view(pickles.DTYPES[f"torch.{dtype}"]).view(size.args[0])
