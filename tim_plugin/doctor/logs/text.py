"""A text log, plain or gzipped, in blocks of whole lines."""

import gzip
import zlib
from collections.abc import Iterator

from tim_plugin.doctor.logs.log_file import MAX_BYTES, MAX_LINE, LogFile
from tim_plugin.doctor.readers.json_lines import as_text
from tim_plugin.errors import TimError
from tim_plugin.log import progress

# A block is read in small parts, since a gzip file that is cut short loses the part that meets its end.
_PART = 1 << 12
_PARTS = 1 << 8


def blocks(log: LogFile) -> Iterator[str]:
    """Every line ends in a newline, whatever the file has there, except a last one that is cut short."""
    yield from progress(_blocks(log), f"Reading {log.path.name!r}", "MB")


def lines(log: LogFile) -> Iterator[str]:
    for block in blocks(log):
        start = 0
        while start < len(block):
            end = block.find("\n", start) + 1 or len(block)
            yield block[start:end]
            start = end


def _blocks(log: LogFile) -> Iterator[str]:
    size = 0
    with log.path.open("rb") as file:
        read: list[str] = []
        try:
            text = as_text(file)
            while part := text.read(_PART):
                read.append(part)
                if len(read) < _PARTS:
                    continue
                read.append(text.readline(MAX_LINE))
                if len(read[-1]) == MAX_LINE:
                    raise TimError(f"{log.path} has a line of more than {MAX_LINE >> 20} MiB, too long for a log")
                block = "".join(read)
                read = []
                size += len(block)
                if size > MAX_BYTES:
                    raise TimError(f"{log.path} unpacks to more than {MAX_BYTES >> 30} GiB. Pass a part of it")
                yield block
        except EOFError:
            log.notes.append(f"{log.path} is cut short, and the rest was left out.")
        except (zlib.error, gzip.BadGzipFile) as error:
            raise TimError(f"{log.path}: the gzip data is damaged: {error}") from None
        yield "".join(read)
