"""What the token check and the engine's records say of a batch's rows."""

from dataclasses import replace

from tim_plugin.config import TimConfig
from tim_plugin.data.accumulator import Sums
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.errors import TimError
from tim_plugin.step import metrics


def unsound_rows(config: TimConfig, rollouts: Rollouts) -> dict[int, str]:
    """Returns the rows to train as the framework alone would, each with the reason.

    Raises where the config forbids that.
    """
    reasons = {}
    for row in rollouts.real_rows:
        audit = rollouts.audits[row]
        if audit is None:
            continue
        name = rollouts.ids[row]
        difference = audit.images.difference if audit.images else None
        if difference and config.token_passthrough:
            reasons[row] = f"The trainer's images are not the engine's in trajectory {name}: {difference.what}."
        elif audit.problem and config.token_passthrough:
            reasons[row] = (
                f"The trainer's tokens are not the engine's in trajectory {name}, {audit.problem}. "
                "The agent loop has to pass sampled ids on unchanged, and never re-encode their text."
            )
        if row in reasons and config.needs_sound_rollouts:
            raise TimError(f"{reasons[row]} To train on them anyway, set ++tim.token_passthrough=false")
        if row not in reasons and audit.fallback:
            reasons[row] = f"In trajectory {name}, {audit.fallback}."
        if audit.fault:
            raise TimError(f"Trajectory {name} cannot be trained on: {audit.fault}")
    return reasons


def measurable(rollouts: Rollouts) -> Rollouts:
    """Returns the batch with the rows that have no log-probs of the engine's masked out."""
    lacking = {row for row, audit in enumerate(rollouts.audits) if audit and not audit.has_log_probs}
    if not lacking:
        return rollouts
    return replace(rollouts, mask=[mask * (row not in lacking) for row, mask in enumerate(rollouts.mask)])


def audit_sums(config: TimConfig, rollouts: Rollouts) -> Sums:
    audits = [audit for row in rollouts.real_rows if (audit := rollouts.audits[row])]
    spans = (audit.versions[-1][2] - audit.versions[0][2] for audit in audits if audit.versions)
    sums = metrics.version_sums(spans)
    if config.token_passthrough:
        sums["trajectories"] = len(rollouts.real_rows)
        sums["checked"] = sum(audit.is_checked for audit in audits)
        sums["reencoding_differs"] = sum(audit.reencoding_differs for audit in audits)
    if images := [audit.images for audit in audits if audit.images]:
        sums["image_rows"] = len(images)
        sums["images_checked"] = sum(row.is_checked for row in images)
        sums["images_differ"] = sum(row.difference is not None for row in images)
    return sums
