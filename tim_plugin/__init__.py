"""Measure and correct training-inference mismatch in RL training of language models."""

# ruff: noqa: F405
import importlib
from typing import TYPE_CHECKING

from tim_plugin.errors import TimError, TimWarning
from tim_plugin.version import __version__

__all__ = [
    "Batch",
    "Result",
    "SyncCheck",
    "TimConfig",
    "TimError",
    "TimWarning",
    "Trajectory",
    "__version__",
    "correct",
    "fingerprint",
    "format_ranking",
    "generate",
    "locate",
    "make_exact",
    "rank_corrections",
    "record_routes",
    "record_start",
    "register_correction",
    "register_loss",
    "replay_routes",
    "score",
    "self_test",
    "use_fp32_lm_head",
]

if TYPE_CHECKING:
    from tim_plugin.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Loads the rest on first use, so that `tim --help` and veRL's entry point do not wait for torch."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        api = vars(importlib.import_module("tim_plugin.api"))
        globals().update({public: api[public] for public in __all__ if public in api})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
