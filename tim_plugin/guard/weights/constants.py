"""Judges the buffers and tables that no sync carries, and that an engine has to keep through its sleep."""

import re
from collections.abc import Collection

from tim_plugin.guard.weights.entries import Entry, Mark, Role
from tim_plugin.guard.weights.names import TOWER, is_constant

# No setting makes one of these all zero.
_NEVER_BLANK = re.compile(r"(cos_cache|cos_sin\w*_cache|inv_freq|freqs_cis)[^.]*$")


class ConstantCheck:
    def __init__(self) -> None:
        # The checksum of each buffer at the first sync that saw it.
        self._first: dict[object, int] = {}

    def copy(self) -> "ConstantCheck":
        other = ConstantCheck()
        other._first = dict(self._first)
        return other

    def is_lost(self, name: str, rank: int, entry: Entry) -> bool:
        """This applies to a tensor that `has_to_stay`."""
        if entry.is_blank and (Mark.CHANGED in entry.marks or (_NEVER_BLANK.search(name) and entry.size > 1)):
            return True
        # The first sync may write what is in the state dict. An attribute at a new address was computed anew.
        is_as_made = not entry.marks & (Mark.PERSISTENT | Mark.MOVED)
        if Mark.CHANGED in entry.marks and is_constant(name) and is_as_made:
            return True
        if entry.role == Role.ATTRIBUTE or Mark.UNCHANGED in entry.marks:
            return False
        return self._first.setdefault((name, rank, entry.shape, entry.dtype), entry.checksum) != entry.checksum


def has_to_stay(name: str, entry: Entry, loaded: Collection[str], with_tables: Collection[str]) -> bool:
    """`loaded` are the modules whose weights are sent, and `with_tables` those with a constant table as a buffer."""
    module = name.rpartition(".")[0]
    if entry.role == Role.BUFFER:
        return is_constant(name) or module not in loaded
    # Beside such a buffer, an attribute is what the table was made from, and is not read again.
    return is_constant(name) and module not in with_tables and not TOWER.search(name)
