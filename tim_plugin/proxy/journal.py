"""A session's turns on disk, one line for each request, so that they outlive the process.

The first line names the session. Each further one lists the turns of a request. What a turn shares with an earlier one
is written as that one's index and a count, so the file grows as the conversation does.

Format 2 added `kept_sets` to a turn, and format 3 its images.
"""

import json
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import to_json

from tim_plugin.data.images import as_base64, from_base64
from tim_plugin.data.route_codec import decode_routes, encode_routes
from tim_plugin.data.set_codec import decode_sets, encode_sets
from tim_plugin.engine.sampler import Sampling
from tim_plugin.errors import TimError
from tim_plugin.proxy.chat.codec import shared_items
from tim_plugin.proxy.chat.echoes import Echo, EchoSource, Ids
from tim_plugin.proxy.chat.marks import MARK
from tim_plugin.proxy.chat.messages import Message
from tim_plugin.proxy.chat.reply import Reply
from tim_plugin.proxy.chat.vision import PromptImage
from tim_plugin.proxy.chat_request import Stored
from tim_plugin.proxy.sampling import COLUMNS, Sample
from tim_plugin.proxy.turns import Turn
from tim_plugin.remote.protocol import KeptSets

FORMAT = 3
# A journal holds users' prompts.
PRIVATE = 0o600
_Index = Annotated[int, Field(ge=0)]


class Header(BaseModel):
    format: Annotated[int, Field(ge=1, le=FORMAT)] = FORMAT
    session: str
    model: str
    started: datetime


class _Entry(BaseModel):
    """A turn. `like` is the one whose first `kept` pieces and echoes it shares.

    `stored` has the name, how many messages it shares with the last such, the others, and the tools if they changed.
    `images` has how many it shares with `like`, and the digests of the others. `image_files` has those that are new to
    the journal, and `image_mark` is what the stored messages have around a digest.
    """

    model_config = ConfigDict(extra="forbid")

    reply: Reply
    digest: str
    like: _Index | None
    kept: tuple[_Index, _Index]
    pieces: list[Ids]
    echoes: list[tuple[_Index, Ids | None] | None]
    mask: list[int]
    log_probs: list[float]
    versions: list[int | None]
    top: list[list[tuple[float, int]]]
    routes: str | None
    finish: str
    sampling: Sampling
    parent: _Index | None
    base: _Index | None
    routes_from: _Index
    is_raw: bool
    stored: tuple[str, _Index, list[Message], list[dict[str, Any]] | None] | None
    kept_sets: tuple[str, list[float]] | None = None
    images: tuple[_Index, list[str]] = (0, [])
    image_files: dict[str, tuple[str, str, _Index]] = {}
    image_mark: str | None = None


_LINE = TypeAdapter(list[_Entry])


@dataclass
class Journal:
    """`size` is that of the lines that are known to be whole."""

    path: Path
    header: Header
    size: int = 0
    _lacks_newline: bool = False
    _index: dict[EchoSource, int] = field(default_factory=dict)
    _stored: Stored = field(default_factory=lambda: Stored("", [], []))
    _images: dict[str, PromptImage] = field(default_factory=dict)

    def append(self, turns: Sequence[Turn]) -> None:
        """Hands them to the operating system, whole or not at all. Raises OSError."""
        likes = [turns[0].base, *turns[:-1]]
        index = {turn.source: at for at, turn in enumerate(turns, len(self._index))}
        data = to_json([self._entry(turn, like, index) for turn, like in zip(turns, likes, strict=True)]) + b"\n"
        if self.size:
            data = b"\n" * self._lacks_newline + data
        else:
            data = to_json(self.header) + b"\n" + data
        file = os.open(self.path, os.O_WRONLY | (0 if self.size else os.O_CREAT), PRIVATE)
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(file, memoryview(data)[written:], self.size + written)
        except OSError:
            os.ftruncate(file, self.size)
            raise
        finally:
            os.close(file)
        self.size = self.size + len(data)
        self._lacks_newline = False
        self._note(turns)

    def repair(self) -> None:
        """Cuts off what follows the whole lines, and makes the header that of the format to be appended."""
        os.truncate(self.path, self.size)
        if self.header.format == FORMAT:
            return
        self.header.format = FORMAT
        lines = self.path.read_bytes().lstrip().partition(b"\n")[2]
        partial = self.path.with_name(f".{self.path.name}.partial")
        partial.touch(PRIVATE)
        self.size = partial.write_bytes(to_json(self.header) + b"\n" + lines)
        partial.replace(self.path)

    def _note(self, turns: Sequence[Turn]) -> None:
        for turn in turns:
            self._index[turn.source] = len(self._index)
            self._stored = turn.stored or self._stored
            self._images |= {image.digest: image for image in turn.images}

    def _entry(self, turn: Turn, like: Turn | None, new: dict[EchoSource, int]) -> dict[str, Any]:
        def index(other: Turn | None) -> int | None:
            if other is None:
                return None
            return self._index.get(other.source, new.get(other.source))

        sample = turn.sample
        echoes = turn.source.echoes
        stored = None
        if like:
            kept = (shared_items(like.pieces, turn.pieces[:-1]), shared_items(like.source.echoes, echoes))
        else:
            kept = (0, 0)
        if turn.stored:
            name, messages, tools = turn.stored
            count = shared_items(self._stored.messages, messages)
            stored = (name, count, messages[count:], None if tools == self._stored.tools else tools)
        return {
            "reply": vars(turn.reply),
            "digest": turn.source.digest,
            "like": index(like),
            "kept": kept,
            "pieces": turn.pieces[kept[0] : -1],
            "echoes": [echo and (self._index[echo.source], echo.part) for echo in echoes[kept[1] :]],
            **{name: getattr(sample, name) for name in COLUMNS},
            "routes": None if sample.routes is None else encode_routes(sample.routes),
            "finish": sample.finish,
            "sampling": vars(turn.sampling),
            "parent": index(turn.parent),
            "base": index(turn.base),
            "routes_from": turn.routes_from,
            "is_raw": turn.is_raw,
            "stored": stored,
            "kept_sets": sample.kept and (encode_sets(sample.kept.sets), sample.kept.log_probs),
            **(self._image_entry(turn, like) if turn.images else {}),
        }

    def _image_entry(self, turn: Turn, like: Turn | None) -> dict[str, Any]:
        count = shared_items(like.images, turn.images) if like else 0
        new = [image for image in turn.images[count:] if image.digest not in self._images]
        return {
            "images": (count, [image.digest for image in turn.images[count:]]),
            "image_files": {image.digest: (as_base64(image.file), image.placeholder, image.tokens) for image in new},
            "image_mark": MARK if turn.stored else None,
        }

    def _read_images(self, entry: _Entry, like: Turn | None) -> tuple[PromptImage, ...]:
        for digest, (file, placeholder, tokens) in entry.image_files.items():
            self._images[digest] = PromptImage(digest, from_base64(file), placeholder, tokens)
        count, digests = entry.images
        if any(digest not in self._images for digest in digests):
            raise TimError("it has an image that the journal lacks")
        return (*(like.images[:count] if like else ()), *(self._images[digest] for digest in digests))

    def _turn(self, entry: _Entry, turns: list[Turn]) -> Turn:
        like, parent, base = (None if at is None else turns[at] for at in (entry.like, entry.parent, entry.base))
        if like:
            pieces, echoes = (like.pieces[: entry.kept[0]], like.source.echoes[: entry.kept[1]])
        else:
            pieces, echoes = ([], [])
        pieces += [*entry.pieces, entry.reply.ids]
        echoes += [echo and Echo(turns[echo[0]].source, echo[1]) for echo in entry.echoes]
        columns = {name: getattr(entry, name) for name in COLUMNS}
        if {len(values) for values in columns.values()} != {len(entry.reply.ids)}:
            raise TimError("its lists differ in length")
        if len(entry.reply.calls) != len(entry.reply.call_ids):
            raise TimError("its calls and their ids differ in number")
        routes = None if entry.routes is None else decode_routes(entry.routes)
        sample = Sample(list(entry.reply.ids), **columns, routes=routes, finish=entry.finish)
        if entry.kept_sets:
            sample.kept = KeptSets(decode_sets(entry.kept_sets[0]), entry.kept_sets[1])
            if {len(sample.kept.sets), len(sample.kept.log_probs)} != {len(sample.ids)}:
                raise TimError("its kept sets and its tokens differ in number")
        stored = None
        if entry.stored:
            name, count, messages, tools = entry.stored
            for message in messages if entry.image_mark else ():
                message.content = message.content.replace(entry.image_mark or MARK, MARK)
            messages = self._stored.messages[:count] + messages
            stored = Stored(name, messages, self._stored.tools if tools is None else tools)
        source = EchoSource(entry.reply, entry.digest, echoes)
        turn = Turn(source, pieces, sample, entry.sampling, parent, base, entry.routes_from, entry.is_raw, stored)
        turn.images = self._read_images(entry, like)
        return turn


def read_journal(path: Path) -> tuple[Journal | None, list[Turn], str | None]:
    """Returns the journal, its turns, and what is wrong with the line at which they end, if anything.

    A last line that is cut short was never answered, and is no fault. Raises OSError.
    """
    journal = None
    turns = list[Turn]()
    size = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            size = size + len(line)
            known = len(turns)
            try:
                if not line.strip():
                    continue
                if journal is None:
                    journal = Journal(path, Header.model_validate_json(line.removeprefix(b"\xef\xbb\xbf")))
                else:
                    for entry in _LINE.validate_python(json.loads(line)):
                        turns.append(journal._turn(entry, turns))
            except (ValueError, IndexError, RecursionError, struct.error) as error:
                reason = str(error)
                if isinstance(error, ValidationError):
                    reason = f"{'.'.join(map(str, error.errors()[0]['loc']))} {error.errors()[0]['msg']}".strip()
                return journal, turns[:known], f"line {number}: {reason}" if b"\n" in line or b"\r" in line else None
            journal._note(turns[known:])
            journal.size = size
            journal._lacks_newline = not line.endswith(b"\n")
    return journal, turns, None
