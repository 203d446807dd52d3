"""Our captures and NeMo-RL's `train_data_step*.jsonl`, plain or gzipped."""

import functools
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic_core import from_json

from tim_plugin.doctor.rows import MAX_TOKENS
from tim_plugin.errors import TimError

# A record under a capture's keys, its place in the file, and the file's own names for those keys.
Entry = tuple[Mapping[str, object], str, Mapping[str, str]]
# Characters that the longest row can take: for its lists, and for the routes of 96 layers with 8 experts of 2 bytes.
MAX_LINE = 64 * MAX_TOKENS
_MAX_ROUTES = 2048 * MAX_TOKENS
PADDING = "\ufeff\0\x1a \t\n"  # joined files have a byte-order mark in the middle, and a crash can leave zeros
TEXT_ONLY = "veRL's rollout_data_dir holds only text; write a capture with ++tim.capture.dir=FOLDER"
_NEMO = {
    "token_ids": "token_ids",
    "mask": "token_loss_mask",
    "rollout_log_probs": "generation_logprobs",
    "trainer_log_probs": "prev_logprobs",
}


def read(path: Path, file: io.BufferedReader, notes: list[str]) -> Iterator[Entry]:
    for value, where in _values(path, file, notes):
        if not isinstance(value, dict):
            raise TimError(f"{where}: expected a JSON object with token_ids, mask and rollout_log_probs")
        if "generation_logprobs" in value:
            yield _from_nemo(value, path), where, _NEMO | {"advantage": "advantages"}
        elif is_text_rollout(value):
            raise TimError(f"{where}: token_ids is missing. {TEXT_ONLY}")
        else:
            yield value, where, {}


def is_text_rollout(value: object) -> bool:
    return isinstance(value, dict) and "token_ids" not in value and {"input", "output"} <= value.keys()


def _values(path: Path, file: io.BufferedReader, notes: list[str]) -> Iterator[tuple[object, str]]:
    number = 0
    is_first = True
    try:
        text = as_text(file)
        while True:
            start = text.tell() if file.seekable() else None
            if not (line := text.readline(MAX_LINE + 1)):
                return
            number += 1
            where = f"{path}, line {number}"
            if is_first and (line.lstrip().startswith("[") or line.strip() == "{"):  # one JSON document
                line += text.read(MAX_LINE)
                start = None
                limit = MAX_LINE
            else:
                limit = MAX_LINE + _MAX_ROUTES * ('"routes"' in line or '"image_data"' in line)
                line += "" if line.endswith("\n") else text.readline(limit + 1 - len(line))
            if len(line) > limit:
                raise TimError(f"{where} is longer than {limit >> 20} MiB. Write one trajectory a line")
            if not (line := line.strip(PADDING)):
                continue
            try:
                value = from_json(line, allow_inf_nan=True)
            except ValueError as error:
                if is_first or not str(error).startswith("EOF") or text.read(4096).strip():
                    raise TimError(f"{where} is not JSON: {str(error).replace('line 1 ', '')}") from None
                notes.append(f"{where} is cut short, and was left out.")
                return
            # Routes can outweigh all else many times over, and only the few rows that are rescored need them.
            routes = value.get("routes") if isinstance(value, dict) else None
            if start is not None and isinstance(routes, str) and len(routes) > len(line) / 2:
                value["routes"] = functools.partial(_routes_at, path, start, where)
            if is_first and isinstance(value, list):
                yield from ((item, f"{path}, record {index}") for index, item in enumerate(value, 1))
            else:
                yield value, where
            is_first = False
    except EOFError:
        notes.append(f"{path} is cut short after line {number}, and the rest was left out.")
    except (zlib.error, gzip.BadGzipFile) as error:
        raise TimError(f"{path}, line {number + 1}: the gzip data is damaged: {error}") from None


def as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    stream: gzip.GzipFile | io.BufferedReader = file
    if file.peek(2).startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=file)
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="replace")


def _routes_at(path: Path, start: int, where: str) -> str:
    try:
        with path.open("rb") as file, as_text(file) as text:
            text.seek(start)
            return from_json(text.readline().strip(PADDING), allow_inf_nan=True)["routes"]
    except (OSError, EOFError, ValueError, LookupError, TypeError) as error:
        raise TimError(f"{where} cannot be read again for its routes. Has the file changed? {error}") from None


def _from_nemo(line: dict[str, object], path: Path) -> dict[str, object]:
    """Each field is a padded batch of one."""

    def field(name: str) -> object:
        value = line.get(name)
        return value[0] if isinstance(value, list) and len(value) == 1 else value

    record = {key: field(name) for key, name in _NEMO.items()}
    length = field("input_lengths")
    if isinstance(length, int | float) and length % 1 == 0:
        record |= {key: values[: int(length)] for key, values in record.items() if isinstance(values, list)}
    if isinstance(mask := record["mask"], list) and mask:
        mask[0] = 0  # position 0 has no log-prob
        advantages = field("advantages")
        sampled = next((index for index, flag in enumerate(mask) if flag), 0)
        if isinstance(advantages, list) and sampled < len(advantages):
            record["advantage"] = advantages[sampled]
        else:
            record["advantage"] = advantages
    step = re.search(r"step(\d{1,12})", path.name)
    return record | {"step": int(step[1]) if step else None}
