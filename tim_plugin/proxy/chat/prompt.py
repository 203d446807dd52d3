"""A prompt's token ids, in the pieces that turns share."""

from dataclasses import dataclass, field

from tim_plugin.proxy.chat.echoes import Echo, Ids
from tim_plugin.proxy.chat.reply import Reply
from tim_plugin.proxy.chat.vision import PromptImage


@dataclass
class Prompt:
    """Attributes:
    digest, echoes: of its messages, as in `Source`.
    pieces: joined, they are the ids.
    replies: those that it holds whole, in order.
    opening: how it ends: its last run of whitespace and think tags.
    encoded: the texts that were encoded for it, to be remembered if it is answered.
    images: in the order of their placeholders.
    """

    digest: str
    echoes: list[Echo | None]
    pieces: list[Ids] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    opening: str = ""
    encoded: dict[tuple[object, ...], Ids] = field(default_factory=dict)
    length: int = 0
    images: tuple[PromptImage, ...] = ()

    def append(self, piece: Ids) -> None:
        self.pieces.append(piece)
        self.length += len(piece)

    def pop(self) -> Ids:
        self.length -= len(self.pieces[-1])
        return self.pieces.pop()
