"""Lets a sleep or a wake-up be asked for twice, as vLLM does. A repair repeats one whose answer was lost."""

from collections.abc import Callable
from typing import Any

_RELEASE = "ReleaseMemoryOccupationReqInput"
_RESUME = "ResumeMemoryOccupationReqInput"


class Memory:
    """SGLang's scheduler dies if it is asked to release memory that is released, or to resume memory that is not."""

    def __init__(self, dispatch: Callable[[Any], object]) -> None:
        self._dispatch = dispatch
        self._released: set[str] = set()

    def dispatch(self, request: Any) -> object:
        """Handles any request of the scheduler's."""
        kind = type(request).__name__
        if kind not in (_RELEASE, _RESUME):
            return self._dispatch(request)
        from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
        from sglang.srt.managers import io_struct

        releases = kind == _RELEASE
        request.tags = [tag for tag in request.tags or GPU_MEMORY_ALL_TYPES if (tag in self._released) != releases]
        if not request.tags:  # which SGLang would read as all
            return getattr(io_struct, kind.replace("Input", "Output"))()
        answer = self._dispatch(request)
        self._released ^= set(request.tags)
        return answer
