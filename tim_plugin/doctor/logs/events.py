"""TensorBoard's event files.

TensorBoard parses each event and gives its checksum. Its own loader checks and parses every event in Python, and stops
in silence at a damaged one, so the records are walked here, and only those with a wanted name are handed to it.
"""

import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tim_plugin.doctor.logs import names
from tim_plugin.doctor.logs.log_file import MAX_BYTES, LogFile, is_step
from tim_plugin.errors import TimError
from tim_plugin.log import progress

# A record is its length and the checksum of that, an event, and the event's checksum.
_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_VERSION = b"brain.Event:"
_LARGEST_SCALAR_EVENT = 1 << 16
# A tag is the first field of its message: the byte 10, its length, and its text.
_TAG = re.compile(b"\n(?:%b)" % b"|".join(re.escape(bytes([len(name)]) + name.encode()) for name in sorted(names.ALL)))


def is_event_file(start: bytes) -> bool:
    return _VERSION in start[_HEADER.size : 64] and start[4:8] == bytes(4)


def read(path: Path) -> LogFile:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import masked_crc32c
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError as error:
        raise TimError(f"{path} is a TensorBoard file, and reading it needs: pip install tensorboard") from error

    log = LogFile(path, has_steps=True)
    damaged = []
    for number, data, checksum in progress(_wanted_records(log, masked_crc32c), f"Reading {path.name!r}", "value"):
        try:
            if masked_crc32c(data) != checksum:
                raise ValueError("wrong checksum")
            event = Event.FromString(data)
            values = [
                (value.tag, make_ndarray(value.tensor).item() if value.HasField("tensor") else value.simple_value)
                for value in event.summary.value
                if value.tag in names.ALL and _is_scalar(value)
            ]
            if values and is_step(event.step):
                log.add(event.step, values)
        except (DecodeError, ValueError, TypeError):
            damaged.append(number)
    log.note_damage(len(damaged), "event", min(damaged, default=0))
    return log


def _is_scalar(value: Any) -> bool:
    return value.HasField("simple_value") or (value.HasField("tensor") and not value.tensor.tensor_shape.dim)


def _wanted_records(log: LogFile, checksum_of: Callable[[bytes], int]) -> Iterator[tuple[int, bytes, int]]:
    """The number, the event and the checksum of each that has a wanted name."""
    lengths: dict[bytes, int] = {}  # most headers recur, so each is checked once
    number = 0
    with log.path.open("rb", buffering=1 << 20) as file:
        while header := file.read(_HEADER.size):
            number += 1
            length = lengths.get(header)
            if length is None:
                if len(header) < _HEADER.size:
                    break
                length, checksum = _HEADER.unpack(header)
                if checksum != checksum_of(header[:8]) or length > MAX_BYTES:
                    break
                if length > _LARGEST_SCALAR_EVENT:
                    file.seek(length + _CHECKSUM.size, 1)
                    continue
                lengths[header] = length
            record = file.read(length + _CHECKSUM.size)
            if len(record) < length + _CHECKSUM.size:
                break
            if _TAG.search(record):
                yield number, record[:length], _CHECKSUM.unpack_from(record, length)[0]
        else:
            return
    log.notes.append(f"{log.path} is cut short or damaged at event {number}, and the rest was left out.")
