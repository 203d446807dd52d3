"""TensorBoard's event files.

TensorBoard parses each event and gives its checksum. Its own loader checks and parses every event in Python, and stops
in silence at a damaged one, so the records are walked here, and only those with a wanted name are handed to it.
"""

import functools
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from tim_plugin.doctor.logs import names
from tim_plugin.doctor.logs.log_file import LogFile, is_step
from tim_plugin.errors import TimError
from tim_plugin.log import progress

# A record is its length and the checksum of that, an event, and the event's checksum.
_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_VERSION = b"brain.Event:"
_BLOCK = 1 << 20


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
    for place, data, checksum in progress(_wanted_records(log, masked_crc32c), f"Reading {path.name!r}", "value"):
        try:
            if masked_crc32c(data) != checksum:
                raise ValueError("wrong checksum")
            event = Event.FromString(data)
            step = event.step
            for value in event.summary.value:
                tag = value.tag
                if tag not in names.ALL or not is_step(step):
                    continue
                kind = value.WhichOneof("value")
                if kind == "simple_value":
                    log.add(step, [(tag, value.simple_value)])
                elif kind == "tensor" and not value.tensor.tensor_shape.dim:
                    log.add(step, [(tag, make_ndarray(value.tensor).item())])
        except (DecodeError, ValueError, TypeError):
            damaged.append(place)
    log.note_damage(len(damaged), "events", f"byte {min(damaged, default=0)}")
    return log


def _wanted_records(log: LogFile, checksum_of: Callable[[bytes], int]) -> Iterator[tuple[int, bytes, int]]:
    """Yields the place in the file, the event and the checksum of each record that has a wanted name."""
    sizes: dict[bytes, int] = {}  # most headers recur, so each is checked once
    header_size = _HEADER.size
    file_size = log.path.stat().st_size
    offset = 0
    with log.path.open("rb") as file:
        while offset < file_size:
            file.seek(offset)
            block = file.read(_BLOCK)
            block_size = len(block)
            tags = _tag_pattern(log.drop_superseded())
            start = 0
            tag = -1
            while True:
                header = block[start : start + header_size]
                size = sizes.get(header) or _record_size(header, checksum_of)
                if not size or start + size > block_size:
                    break
                sizes[header] = size
                if tag < start:
                    match = tags.search(block, start)
                    tag = match.start() if match else block_size
                if tag < start + size:
                    end = start + size - _CHECKSUM.size
                    yield offset + start, block[start + header_size : end], _CHECKSUM.unpack_from(block, end)[0]
                start += size
            if not start and (not size or offset + size > file_size):
                log.notes.append(f"{log.path} is cut short or damaged at byte {offset}, and the rest was left out.")
                return
            offset += start or size  # a record that is larger than a block holds no scalar


@functools.cache
def _tag_pattern(wanted: frozenset[str]) -> re.Pattern[bytes]:
    """A tag is the first field of its message: the byte 10, its length, and its text."""
    fields = (re.escape(bytes([len(name)]) + name.encode()) for name in sorted(wanted))
    return re.compile(b"\n(?:%b)" % b"|".join(fields))


def _record_size(header: bytes, checksum_of: Callable[[bytes], int]) -> int:
    """Returns 0 if the header is cut short or damaged."""
    if len(header) < _HEADER.size:
        return 0
    length, checksum = _HEADER.unpack(header)
    if checksum == checksum_of(header[:8]):
        return _HEADER.size + length + _CHECKSUM.size
    return 0
