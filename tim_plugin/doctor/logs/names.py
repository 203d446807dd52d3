"""The names under which veRL, old and new, and the plugin log what the post-mortem reads. The best comes first."""

from typing import NamedTuple

from tim_plugin.doctor.thresholds import KL_SCALE, PROBABILITY_SCALE, MetricScale


class MismatchNames(NamedTuple):
    """Names for one quantity, so each may fill the steps that the others lack."""

    names: tuple[str, ...]
    scale: MetricScale


REWARD = ("critic/score/mean", "critic/rewards/mean")
ENTROPY = ("actor/entropy", "actor/entropy_loss")
LENGTH = ("response_length/mean",)
GRAD_NORM = ("actor/grad_norm",)

ON_POLICY_K3 = "tim/k3_on_policy"
# Under veRL's bypass mode the loss logs this, against a policy that is being updated.
BYPASS_K3 = "actor/rollout_corr/k3_kl"
MISMATCH = (
    MismatchNames((ON_POLICY_K3,), KL_SCALE),
    MismatchNames(("tim/k3", "rollout_corr/k3_kl", "mismatch/mismatch_k3_kl", "mismatch/k3_kl"), KL_SCALE),
    MismatchNames(("training/rollout_probs_diff_mean",), PROBABILITY_SCALE),
    MismatchNames(("rollout_corr/kl", "mismatch/mismatch_kl", "mismatch/kl"), KL_SCALE),
    MismatchNames((BYPASS_K3,), KL_SCALE),
)

# veRL logs each with its better name, so a file that has the second has no need of the first.
SUPERSEDED = {
    "critic/rewards/mean": "critic/score/mean",
    "rollout_corr/kl": "rollout_corr/k3_kl",
    "mismatch/mismatch_kl": "mismatch/mismatch_k3_kl",
}

GUARD_STATUS = "tim/guard/status"
GUARD_REPAIRS = "tim/guard/repairs"
SAVE_TIME = ("timing_s/save_checkpoint", "timing/save_checkpoint")
# Each is above 0 at most steps of one of the asynchronous trainers.
LAG = (
    "training/off_policy/trajectory_staleness_worst/mean",
    "fully_async/count/current_param_version",
    "timing_s/generate_async",
)

CURVES = frozenset([*REWARD, *ENTROPY, *LENGTH, *GRAD_NORM, *(name for kind in MISMATCH for name in kind.names)])
ALL = CURVES | {GUARD_STATUS, GUARD_REPAIRS, *SAVE_TIME, *LAG}
