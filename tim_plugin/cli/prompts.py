"""Reads `--prompts`: lines of text, JSON Lines, one JSON list, or a parquet file such as veRL trains on."""

import json
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tim_plugin.errors import TimError

# Text, token ids or chat messages.
Prompt = str | list[int] | list[dict[str, Any]]
# Where data sets keep a prompt. A record's first of these counts.
_KEYS = ("prompt", "messages", "question", "problem", "text", "input_ids")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PARQUET_ROWS = 256


def read_prompts(path: Path) -> Iterator[Prompt]:
    if path.suffix.lower() == ".parquet":
        return _parquet_prompts(path)
    return _text_prompts(path)


def _parquet_prompts(path: Path) -> Iterator[Prompt]:
    """Only as many rows are read as are asked for, and only the columns that may hold a prompt."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise TimError("--prompts needs pyarrow for a parquet file: pip install pyarrow") from error
    try:
        with parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            batches = file.iter_batches(_PARQUET_ROWS, columns=[key for key in _KEYS if key in names] or names)
            records = (record for batch in batches for record in batch.to_pylist())
            yield from (_prompt(record, f"{path}, row {number}") for number, record in enumerate(records, 1))
    except (OSError, pyarrow.ArrowException) as error:
        raise TimError(f"cannot read --prompts: {error}") from error


def _text_prompts(path: Path) -> Iterator[Prompt]:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise TimError(f"cannot read --prompts: {error}") from error
    whole = _parsed(text)
    if whole and isinstance(whole, list | dict):
        if isinstance(whole, list) and not _is_ids(whole) and not _is_chat(whole):
            records = whole
        else:
            records = [whole]
        yield from (_prompt(record, f"{path}, record {number}") for number, record in enumerate(records, 1))
        return
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = _parsed(lines[0][1]) if lines else None
    is_json = path.suffix.lower() in _JSON_SUFFIXES or isinstance(first, dict) or _is_chat(first)
    is_json = is_json or all(isinstance(_parsed(line), str | list) for _, line in lines)
    if is_json and first is None and text.lstrip().startswith("["):  # one list, with a mistake somewhere in it
        _loaded(text, path, 1)
    for number, line in lines:
        if not is_json:
            yield ids if _is_ids(ids := _parsed(line)) else line
            continue
        yield _prompt(_loaded(line, path, number), f"{path}, line {number}")


def _loaded(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        number = first_line + getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", error)
        raise TimError(f"{path}, line {number} is not JSON: {reason}. Plain text goes in a .txt file") from None


def _prompt(record: Any, where: str) -> Prompt:
    if isinstance(record, dict):
        keys = [key for key in _KEYS if key in record]
        if not keys:
            raise TimError(f"{where} has the keys {reprlib.repr(list(record))}; expected one of {', '.join(_KEYS)}")
        key = next((key for key in keys if record[key] is not None), keys[0])
        record = record[key]
        where = f"{where}: {key}"
    if _is_chat(record) and record[-1]["role"] == "assistant":  # the data set's own answer
        record = record[:-1]
    if not (_is_ids(record) or _is_chat(record) or (isinstance(record, str) and record.strip())):
        raise TimError(
            f"{where} is {reprlib.repr(record)}; expected text, token ids, or messages with a role and content"
        )
    return record


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)


def _is_chat(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in value)
