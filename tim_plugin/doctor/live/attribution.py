"""Which side has departed when the engine's prefill differs from the trainer.

The reference is transformers' plain code, on the checkpoint's config and on inputs that are built from the ids alone.
"""

from tim_plugin.data.findings import Side
from tim_plugin.doctor.live.comparisons import Comparisons, distance
from tim_plugin.doctor.live.sides import FOREIGN_CODE, RESTORED

_EAGER_TOKENS = 2048  # eager attention holds a score for each pair of tokens
_NEAR = 0.5  # of the distance between the two sides
_NAMED = 3
NEXT_STEPS = {
    "engine": "Compare that module's weights and buffers in the engine with the trainer's. Then try the engine with "
    "another attention or MoE backend, without its custom kernels, or in another release.",
    "trainer": "Check the code that builds the trainer's inputs, and try another attention kernel: "
    "++actor_rollout_ref.model.override_config.attn_implementation=eager is the slow one that is known to be right.",
    "unknown": (
        "Compare that module on both sides: its weights and buffers, and the code that runs it. Switching the backend "
        "on one side shows whether that side is at fault. `tim doctor --model` is a third opinion."
    ),
}


def attribute_side(compared: Comparisons) -> tuple[Side, str]:
    """Returns the side, and the reason."""
    experiments = compared.experiments
    trainer = experiments.settings["trainer"]
    if FOREIGN_CODE not in trainer:
        return "unknown", "The trainer is not a Hugging Face model, so there is no reference to compare it with."
    inputs = compared.plain.inputs
    if inputs is None:
        return "unknown", "The inputs of the trainer's model could not be checked."
    if "ids" in inputs:
        return "trainer", "The trainer's model is given other token ids than the row's."
    if foreign := trainer[FOREIGN_CODE]:
        return "unknown", f"The trainer runs code that is not transformers' own: {', '.join(foreign[:_NAMED])}."
    declared = experiments.case.declared
    if RESTORED in trainer or any(trainer.get(key, value) != value for key, value in declared.items()):
        return "unknown", "The trainer's settings are not the checkpoint's, but those that were tried change little."
    lines = experiments.lines[:1]
    if len(lines[0].ids) > _EAGER_TOKENS:
        return "unknown", "The rows are too long to check the trainer's attention kernel."
    scores = experiments.score(lines, changes={"_attn_implementation": "eager"}, hidden_ids=())
    if not scores.unsupported_reason:
        plain = experiments.column(scores.log_probs)
        engine = compared.columns["prefill"][: len(plain)]
        own = compared.columns["alone"][: len(plain)]
        if distance(plain, own) < _NEAR * distance(engine, own):
            return "engine", "The trainer matches transformers' reference code with the checkpoint's config."
        if distance(plain, engine) < _NEAR * distance(engine, own):
            return "trainer", "With eager attention and plain inputs in place of its own, it matches the engine."
    return "unknown", "Neither side matches transformers' reference code."
