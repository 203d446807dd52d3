"""Measure and correct training-inference mismatch in RL training of language models."""

from tim_plugin.align.head import use_fp32_lm_head
from tim_plugin.align.routing import record_routes, replay_routes
from tim_plugin.batch import Batch
from tim_plugin.config import TimConfig
from tim_plugin.corrections.apply import Result, correct
from tim_plugin.engine.offline import generate, score
from tim_plugin.errors import TimError, TimWarning
from tim_plugin.exact.model import make_exact
from tim_plugin.exact.selftest import self_test
from tim_plugin.registry import register_correction, register_loss
from tim_plugin.trajectory import Trajectory
from tim_plugin.version import __version__

__all__ = [
    "Batch",
    "Result",
    "TimConfig",
    "TimError",
    "TimWarning",
    "Trajectory",
    "__version__",
    "correct",
    "generate",
    "make_exact",
    "record_routes",
    "register_correction",
    "register_loss",
    "replay_routes",
    "score",
    "self_test",
    "use_fp32_lm_head",
]
