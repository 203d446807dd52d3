"""Turns one sample of a dump, under its framework's names, into a capture's record."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tim_plugin.doctor.readers import pickles
from tim_plugin.doctor.readers.errors import NoRowsError
from tim_plugin.doctor.rows import MAX_TOKENS, Array
from tim_plugin.errors import TimError

_BOTH = {"rollout_log_probs": "rollout_log_probs", "advantage": "advantages"}
SLIME = {"token_ids": "tokens", "mask": "loss_masks", "trainer_log_probs": "log_probs", **_BOTH}
VERL = {"token_ids": "input_ids", "mask": "response_mask", "trainer_log_probs": "old_log_probs", **_BOTH}
ATTENDED = "attention_mask"
_REQUIRED = ("token_ids", "mask", "rollout_log_probs")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Inside, any failure becomes an error that names the file."""
    try:
        yield
    except TimError:
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise TimError(f"{path} is damaged, or is not a dump of slime, Miles or veRL: {error!r:.200}") from None


def by_row(columns: Mapping[str, Any], names: Mapping[str, str], path: Path) -> Iterator[dict[str, object]]:
    columns = {name: values for name, values in columns.items() if values is not None}
    for key in _REQUIRED:
        if names[key] not in columns:
            raise NoRowsError(f"{path}: {names[key]} is missing")
    counts = {name: len(values) for name, values in columns.items()}
    if len(set(counts.values())) != 1:
        raise TimError(f"{path}: expected token ids, a mask and log-probs for the same samples, and found {counts}")
    for index in range(max(counts.values())):
        yield {name: values[index] for name, values in columns.items()}


def required(sample: Mapping[str, object], name: str, where: str) -> Array:
    """Returns one of a sample's lists, as float64."""
    values = pickles.tensor(sample.get(name))
    if values is None:
        raise TimError(f"{where}: {name} is missing")
    is_flat = isinstance(values, Tensor | np.ndarray) and values.ndim == 1
    if not is_flat and not isinstance(values, list):
        raise TimError(f"{where}: {name} is not a list or tensor with one value for each token")
    if len(values) > MAX_TOKENS:
        raise TimError(f"{where}: {name} has {len(values)} entries, and the limit is {MAX_TOKENS}")
    if isinstance(values, Tensor):
        return values.double().numpy()
    return np.fromiter(values, np.float64)


def record(sample: Mapping[str, object], names: Mapping[str, str], where: str) -> dict[str, object]:
    """A sample's ids cover the prompt too, and all else only the response."""
    present = [key for key, name in names.items() if key in _REQUIRED or sample.get(name) is not None]
    lists = {key: required(sample, names[key], where) for key in present}
    ids = lists.pop("token_ids")
    mask = lists["mask"]
    for key, values in lists.items():
        if len(values) != len(mask) or len(values) > len(ids):
            raise TimError(
                f"{where}: {names[key]} has {len(values)} entries, for a response of {len(mask)} in {len(ids)} tokens"
            )
    advantages = lists.pop("advantage", None)
    advantage = None
    if advantages is not None and (mask == 1).any():
        advantage = float(advantages[mask == 1].mean())
    if sample.get(ATTENDED) is None:
        real = slice(None)
    else:
        real = required(sample, ATTENDED, where) == 1
    padded = {key: np.pad(values, (len(ids) - len(mask), 0))[real] for key, values in lists.items()}
    return {**padded, "token_ids": ids[real], "advantage": advantage}
