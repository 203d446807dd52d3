"""A session's finished turns, as a tree, and the training sequences that it holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch

from tim_plugin.data.routes import pad_routes
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.engine.sampler import Sampling
from tim_plugin.proxy.sampling import Sample


@dataclass(eq=False)
class Turn:
    """`pieces` joined are the prompt and, as the last piece, the reply. Turns share their pieces.

    `parent` is the latest turn that this one goes on from, token for token. The sample's routes start at the
    parent's last token.
    """

    parent: "Turn | None"
    pieces: list[tuple[int, ...]]
    sample: Sample
    sampling: Sampling

    def __post_init__(self) -> None:
        self.length = sum(map(len, self.pieces))
        self.start = self.length - len(self.sample.ids)
        self.first_start: int = self.parent.first_start if self.parent else self.start

    def lineage(self) -> list["Turn"]:
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]


def trajectories(turns: Sequence[Turn]) -> list[tuple[Trajectory, Sampling | None]]:
    """One for each branch, oldest first, with the sampling settings that its turns share.

    A turn that several branches go on from is trained in the latest of them, and is context in the others.
    """
    results, claimed = [], set[Turn]()
    for turn in reversed(turns):  # children come after their parents
        if turn not in claimed:
            lineage = turn.lineage()
            trained = [member for member in lineage if member not in claimed]
            claimed.update(trained)
            settings = {member.sampling for member in trained}
            results.append((_join(lineage, trained), settings.pop() if len(settings) == 1 else None))
    return results[::-1]


def _join(lineage: list[Turn], trained: list[Turn]) -> Trajectory:
    ids = list(chain.from_iterable(lineage[-1].pieces))
    mask, log_probs = [0] * len(ids), [0.0] * len(ids)
    versions: list[int | None] = [None] * len(ids)
    for turn in trained:
        span = slice(turn.start, turn.length)
        mask[span], log_probs[span] = [1] * len(turn.sample.ids), turn.sample.log_probs
        versions[span] = turn.sample.versions
    parts = [turn.sample.routes for turn in lineage if turn.sample.routes is not None]
    routes = pad_routes(torch.cat(parts), len(ids)) if len(parts) == len(lineage) else None
    return Trajectory(ids, mask, log_probs, versions if set(versions) != {None} else None, routes)
