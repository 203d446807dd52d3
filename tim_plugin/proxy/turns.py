"""A session's finished turns, as a tree, and the training sequences that it holds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from tim_plugin.data.capture import ImageKeys, capture_record
from tim_plugin.data.image_check import RowImages
from tim_plugin.data.routes import pad_routes
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.engine.sampler import Sampling
from tim_plugin.proxy.chat.codec import shared_items
from tim_plugin.proxy.chat.echoes import EchoSource, Ids
from tim_plugin.proxy.chat.reply import Reply
from tim_plugin.proxy.chat.vision import PromptImage
from tim_plugin.proxy.chat_request import Stored
from tim_plugin.proxy.sampling import COLUMNS, Sample


@dataclass(eq=False)
class Turn:
    """Attributes:
    source: the reply, and the conversation that it answers.
    pieces: joined, they are the prompt and, as the last piece, the reply. Turns share their pieces.
    parent: the latest turn that this one goes on from, token for token.
    base: an earlier turn that starts alike. It holds the routes before `routes_from`, and the sample the rest.
    is_raw: whether the prompt came as it is, and not as messages.
    images: the prompt's, in order. Turns share them.
    """

    source: EchoSource
    pieces: list[Ids]
    sample: Sample
    sampling: Sampling
    parent: "Turn | None" = None
    base: "Turn | None" = None
    routes_from: int = 0
    is_raw: bool = False
    stored: Stored | None = None
    images: tuple[PromptImage, ...] = ()

    def __post_init__(self) -> None:
        self.length = sum(map(len, self.pieces))
        self.start = self.length - len(self.sample.ids)
        self.first_start: int = self.parent.first_start if self.parent else self.start
        if self.sample.routes is None:
            self.routed = 0
        else:
            self.routed = self.routes_from + len(self.sample.routes)

    @property
    def reply(self) -> Reply:
        return self.source.reply

    def lineage(self) -> list["Turn"]:
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]

    def sampling_record(self) -> dict[str, object]:
        """Returns where the reply stands in a sequence, and how it was sampled."""
        record: dict[str, object] = {"start": self.start, "end": self.length, **asdict(self.sampling)}
        if kept := self.sample.kept:
            record["kept_ids"] = [ids.tolist() for ids in kept.sets.ids.split(kept.sets.sizes.tolist())]
            pairs = zip(kept.log_probs, self.sample.mask, strict=True)
            record["kept_log_probs"] = [value if drawn and math.isfinite(value) else None for value, drawn in pairs]
        return record

    def routes(self) -> Tensor | None:
        parts: list[Tensor] = []
        turn: Turn | None = self
        end = self.length
        while turn and end:
            if end > turn.routes_from:
                if turn.sample.routes is not None:
                    parts.append(turn.sample.routes[: end - turn.routes_from])
                elif any(turn.sample.mask):
                    return None
                end = turn.routes_from
            turn = turn.base
        return pad_routes(torch.cat(parts[::-1]), self.length) if parts else None


class Branch(NamedTuple):
    """The turns that lead to a leaf, and those of them that are trained in it."""

    leaf: Turn
    trained: list[Turn]

    def trajectory(self) -> Trajectory:
        ids = list(chain.from_iterable(self.leaf.pieces))
        columns = {name: [filler] * len(ids) for name, filler in COLUMNS.items()}
        for turn in self.trained:
            for name, values in columns.items():
                values[turn.start : turn.length] = getattr(turn.sample, name)
        versions = columns["versions"] if set(columns["versions"]) != {None} else None
        return Trajectory(ids, columns["mask"], columns["log_probs"], versions, self.leaf.routes())

    def record(self, identity: str, image_keys: ImageKeys) -> dict[str, object]:
        """Returns it as a line of a capture file.

        The settings that all its turns share are also given for the whole.
        """
        settings = {turn.sampling for turn in self.trained}
        shared = asdict(settings.pop()) if len(settings) == 1 else {}
        forced = [turn.start + at for turn in self.trained for at, drawn in enumerate(turn.sample.mask) if not drawn]
        digests = [image.digest for image in self.leaf.images]
        return capture_record(
            self.trajectory(),
            id=identity,
            forced=forced or None,
            sampling=[turn.sampling_record() for turn in self.trained],
            kept_sizes=self._kept_sizes(),
            **shared,
            **image_keys.of(RowImages(digests) if digests else None),
        )

    def _kept_sizes(self) -> list[int] | None:
        """They are given only if the engine's own log-probs are over the sets, since a reader then normalises over as
        many tokens.
        """
        truncated = [turn for turn in self.trained if turn.sampling.truncates]
        if not truncated:
            return None
        sizes = [0] * self.leaf.length
        for turn in truncated:
            kept = turn.sample.kept
            if not kept or kept.log_probs != turn.sample.log_probs:
                return None
            sizes[turn.start : turn.length] = kept.sets.sizes.tolist()
        return sizes


def branches(turns: Sequence[Turn]) -> list[Branch]:
    """Returns them oldest first, leaving out any in which every token was forced.

    A turn that several branches go on from is trained in the latest of them, and is context in the others.
    """
    results = []
    claimed = set[Turn]()
    for turn in reversed(turns):  # children come after their parents
        if turn not in claimed:
            trained = [member for member in turn.lineage() if member not in claimed]
            claimed.update(trained)
            if any(any(member.sample.mask) for member in trained):
                results.append(Branch(turn, trained))
    return results[::-1]


def records(turns: Sequence[Turn], name: str) -> Iterator[dict[str, object]]:
    """The records come one at a time: together they repeat what the turns share, and can be a hundred times their
    size.
    """
    image_keys = ImageKeys({image.digest: image.file for turn in turns for image in turn.images})
    return (branch.record(f"{name}/{index}", image_keys) for index, branch in enumerate(branches(turns)))


def shared_tokens(left: Sequence[Ids], right: Sequence[Ids]) -> int:
    count = shared_items(left, right)
    if count < min(len(left), len(right)):
        rest = shared_items(left[count], right[count])
    else:
        rest = 0
    return sum(map(len, left[:count])) + rest
