"""What a sync check can conclude of a tensor."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    NOTHING_SENT = enum.auto()
    NO_ADAPTER = enum.auto()
    NO_MATCH = enum.auto()
    # A weight has the values of an earlier sync.
    STALE = enum.auto()
    # A quantised or transformed weight has stood still while the trainer's moved.
    FROZEN = enum.auto()
    UNSENT = enum.auto()
    # A copy that the engine derives from its own weights has not followed them.
    STALE_COPY = enum.auto()
    # CUDA graphs read a tensor at an address that it has left.
    MOVED = enum.auto()
    WRONG = enum.auto()
    # A quantised weight has scales that no quantiser gives.
    INVALID_SCALE = enum.auto()
    # A buffer or a table that no sync carries has changed, or is blank.
    LOST_CONSTANT = enum.auto()


class Fault(NamedTuple):
    kind: Kind
    # The tensor, by the engine's name for it. None where the whole engine is at fault.
    name: str | None = None
    ranks: tuple[int, ...] = ()
    # The sync whose values it still has. None if that is not known, or if they are those of the engine's start.
    version: int | None = None
    # The first expert that is wrong, where that is known.
    expert: int | None = None
    # Of a copy: the parameters that it is derived from.
    sources: tuple[str, ...] = ()
    # Whether it has been seen to hold them as they are, one below the other.
    is_joined: bool = False


class Reason(str, enum.Enum):
    """Says why a tensor was neither proved nor found wrong."""

    NOT_SENT = "not sent"
    REORDERED = "the right values, in an order that the check does not know"
    QUANTIZED = "quantised"
    TRANSFORMED = "transformed by the engine"
    UNKNOWN_ORIGIN = "made by the engine, in a way that the check does not know"
    BALANCED = "experts that the engine moves between its ranks"
    UNREAD = "experts that no rank that was read holds"

    def __str__(self) -> str:
        return self.value
