"""What a fingerprint holds of one tensor."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from tim_plugin.guard.weights.sums import MODULUS, Sums

# Blocks for each of 36,000 experts' matrices would be most of a fingerprint, so a layer's experts share them in this
# many groups. Each rank holds whole groups, for any expert-parallel size that divides their number.
EXPERT_GROUPS = 16
FP8 = "float8_e4m3fn"


class Role(enum.IntEnum):
    """Says how its module holds a tensor."""

    PARAMETER = 0
    BUFFER = 1
    ATTRIBUTE = 2


class Mark(enum.IntFlag):
    """What the process that holds a tensor knows of it."""

    NONE = 0
    # The order in which its kernel takes the projections of an expert.
    GATE_FIRST = enum.auto()
    UP_FIRST = enum.auto()
    # The engine moves and copies experts between ranks to balance their load, so their ids are not the trainer's.
    BALANCED = enum.auto()
    # All sampled values of one of its matrices are NaN, or all are negative.
    NAN = enum.auto()
    NEGATIVE = enum.auto()
    # A buffer that is in its model's state dict, so that a loader may write it.
    PERSISTENT = enum.auto()
    # Its module is known to derive it from its `sources`. It is, or is not, what the formula makes of them.
    DERIVED = enum.auto()
    CURRENT = enum.auto()
    OUTDATED = enum.auto()
    # Against the engine's start. MOVED is to another address, and CAPTURED means that a graph reads the old one.
    UNCHANGED = enum.auto()
    CHANGED = enum.auto()
    MOVED = enum.auto()
    CAPTURED = enum.auto()
    # At the engine's start it held the values of its `sources`.
    COPIED = enum.auto()
    # And as they are, one below the other.
    JOINED = enum.auto()


@dataclass(frozen=True, eq=False)
class Entry:
    """One tensor, as a matrix. A layer's experts make one entry, whether they came packed or one by one."""

    shape: tuple[int, int]
    dtype: str
    # By dtype: the tensor's own, and each that it was rounded to. Under FP8 are the codes that it is quantised to.
    sums: dict[str, Sums]
    # A few values of each matrix, in bfloat16, which tell how far an update has moved it.
    sample: NDArray[np.float32]
    segments: tuple[int, ...]
    experts: tuple[int, ...] | None = None
    role: Role = Role.PARAMETER
    # The name under which the same memory came first.
    same_as: str | None = None
    marks: Mark = Mark.NONE
    # The parameters of the same rank from which it is known to be derived.
    sources: tuple[str, ...] = ()
    # By dtype, the sums of equal runs of experts. Only these then have blocks.
    expert_groups: dict[str, Sums] | None = None

    @property
    def size(self) -> int:
        return len(self.sample) * math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.torch_dtype.itemsize

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def own(self) -> Sums:
        """Returns the sums of its values as they are."""
        return self.sums[self.dtype]

    @property
    def checksum(self) -> int:
        """Returns a checksum of all its values, in whatever order."""
        return int(self.own.total.sum()) % MODULUS

    @property
    def is_blank(self) -> bool:
        """Returns whether it looks like memory that nothing has written."""
        return Mark.NAN in self.marks or not self.own.total.any()

    @property
    def is_uniform(self) -> bool:
        """Returns whether it seems to hold a single value, which fits any layout and equals any other such tensor."""
        if not self.sample.size:
            return self.is_blank
        return not self.sample.min() < self.sample.max()

    def select(self, rows: Sequence[int]) -> "Entry":
        rows = list(rows)
        sums = {dtype: sums.select(rows) for dtype, sums in self.sums.items()}
        experts = self.experts and tuple(self.experts[row] for row in rows)
        return replace(self, sums=sums, sample=self.sample[rows], experts=experts, expert_groups=self._groups_of(rows))

    def with_expert_groups(self) -> "Entry":
        count = math.gcd(len(self.sample), EXPERT_GROUPS)
        without_blocks = {}
        for dtype, sums in self.sums.items():
            total = sums.total[:, None]
            without_blocks[dtype] = Sums(sums.moments, total, total, sums.segments)
        groups = {dtype: grouped(sums, count) for dtype, sums in self.sums.items()}
        return replace(self, sums=without_blocks, expert_groups=groups)

    def _groups_of(self, rows: list[int]) -> dict[str, Sums] | None:
        """Returns None unless `rows` are whole groups."""
        if not self.expert_groups:
            return None
        size = len(self.sample) // len(next(iter(self.expert_groups.values())).rows)
        groups = [row // size for row in rows[::size]]
        if rows != [group * size + place for group in groups for place in range(size)]:
            return None
        return {dtype: sums.select(groups) for dtype, sums in self.expert_groups.items()}


def restored_key(dtype: str) -> str:
    """Returns the key in `Entry.sums` for a weight that an engine quantises, and then holds or restores in `dtype`."""
    return f"restored {dtype}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def grouped(sums: Sums, groups: int) -> Sums:
    """Each expert has its own weight, so that they cannot trade places. It is odd, so that no bit is shifted out."""
    weights = 2 * np.arange(len(sums.rows) // groups) + 1
    return Sums(*(weights @ field.reshape(groups, len(weights), -1) % MODULUS for field in sums))
