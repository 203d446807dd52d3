"""Where each public name of `tim_plugin` comes from."""

# ruff: noqa: F401
from tim_plugin.align.head import use_fp32_lm_head
from tim_plugin.align.routing import record_routes, replay_routes
from tim_plugin.config import TimConfig
from tim_plugin.corrections.registry import register_correction, register_loss
from tim_plugin.data.batch import Batch
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.doctor.calibrate.gradient_error import format_ranking, rank_corrections
from tim_plugin.doctor.locate.models import locate
from tim_plugin.engine.offline import generate, score
from tim_plugin.engine.selftest import self_test
from tim_plugin.exact.model import make_exact
from tim_plugin.guard.weights.fingerprints import fingerprint
from tim_plugin.guard.weights.start import record_start
from tim_plugin.guard.weights.sync import SyncCheck
from tim_plugin.step.apply import Result, correct
