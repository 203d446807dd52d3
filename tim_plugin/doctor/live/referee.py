"""Which side is at fault when a module differs and no setting explains it.

transformers' plain code is what a checkpoint means. A trainer that is shown to compute that is in the right.
"""

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.live.experiments import Experiments
from tim_plugin.doctor.live.sides import FOREIGN_CODE, RESTORED

CAUSE = "module"
_EAGER_TOKENS = 2048  # eager attention holds a score for each pair of tokens
_NEAR = 0.5  # of the distance between the two sides
_NAMED = 3
_FIXES = {
    "engine": "Compare that module's weights and buffers in the engine with the trainer's. Then try the engine with "
    "another attention or MoE backend, without its custom kernels, or in another release.",
    "trainer": "Choose another attention kernel: ++actor_rollout_ref.model.override_config.attn_implementation=eager "
    "is the slow one that is known to be right.",
    "unknown": "Compare that module on both sides: its weights and buffers, and the code that runs it. Another backend "
    "on one side changes only that side's code, and so shows which it is. `tim doctor --model` is a third opinion.",
}


def judge_sides(experiments: Experiments, evidence: str, share: float) -> Finding:
    side, reason = _side(experiments)
    return Finding(CAUSE, side, share, f"{evidence} {reason}", _FIXES[side], tested=True)


def _side(experiments: Experiments) -> tuple[Side, str]:
    trainer, declared = experiments.settings["trainer"], experiments.case.declared
    if FOREIGN_CODE not in trainer:
        return "unknown", "No setting that could be tried explains it."
    if foreign := trainer[FOREIGN_CODE]:
        return "unknown", f"The trainer runs code that is not transformers' own: {', '.join(foreign[:_NAMED])}."
    if RESTORED in trainer or any(trainer.get(key, value) != value for key, value in declared.items()):
        return "unknown", "The trainer's settings are not the checkpoint's, but those that were tried change little."
    lines = experiments.lines[:1]
    if len(lines[0].ids) > _EAGER_TOKENS:
        return "unknown", "The rows are too long to check the trainer's attention kernel."
    scores = experiments.score(lines, changes={"_attn_implementation": "eager"})
    if not scores.obstacle:
        plain = experiments.column(scores.log_probs)
        engine, own = (experiments.columns[name][: len(plain)] for name in ("prefill", "alone"))
        gap = np.abs(engine - own).mean()
        if np.abs(plain - own).mean() < _NEAR * gap:
            return "engine", "The trainer gives what transformers' plain code does with the checkpoint's config."
        if np.abs(plain - engine).mean() < _NEAR * gap:
            return "trainer", "With eager attention in place of its own kernel, the trainer matches the engine."
    return "unknown", "Neither side gives what transformers' plain code does."
