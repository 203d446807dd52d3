"""Token ids that share their start with earlier ones, so that an agent's turns take memory only for what is new."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.integer]


class TokenChain:
    """The first `_start` ids of `_parent`, and then its own. The parent is the candidate that shares the most."""

    def __init__(self, ids: Sequence[int], candidates: Sequence["TokenChain"] = ()) -> None:
        array = np.array(ids, np.int32)
        self._parent: TokenChain | None = None
        self._start = 0
        for candidate in candidates:
            if (length := candidate.common_length(array)) > self._start:
                self._parent = candidate
                self._start = length
        self._own = array[self._start :].copy()

    def __len__(self) -> int:
        return self._start + len(self._own)

    def whole(self) -> Ids:
        """The result must not be written to."""
        if self._parent is None:
            return self._own
        ids = np.empty(len(self), np.int32)
        link: TokenChain | None = self
        end = len(self)
        while link is not None:
            if link._start < end:
                ids[link._start : end] = link._own[: end - link._start]
                end = link._start
            link = link._parent
        return ids

    def common_length(self, ids: Ids) -> int:
        """Returns how far `ids` agree with these."""
        length = min(len(self), len(ids))
        differs = self.whole()[:length] != ids[:length]
        return int(differs.argmax()) if differs.any() else length
