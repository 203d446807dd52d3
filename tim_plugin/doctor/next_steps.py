"""What to do after a timeline: where to resume, what to turn on, and how to measure what was not logged."""

from collections.abc import Iterator
from dataclasses import dataclass

from tim_plugin.doctor.checkpoints import Checkpoints
from tim_plugin.doctor.evidence.timeline import Timeline

_CAPTURE = "++tim.capture.dir=captures"


@dataclass(frozen=True)
class NextStep:
    """Each of the `commands` is quoted for a shell."""

    text: str
    commands: tuple[str, ...] = ()


def resume(timeline: Timeline, checkpoints: Checkpoints) -> Iterator[NextStep]:
    last_sound = timeline.last_sound_step
    if last_sound is None:
        return
    if timeline.resume_from is not None:
        text = f"Resume from global_step_{timeline.resume_from}, the last checkpoint from before the trouble."
        if not checkpoints.are_here:
            text += " It was saved, but was not found here."
        overrides = checkpoints.resume_overrides(timeline.resume_from)
        yield NextStep(text + _placeholder(checkpoints), (overrides,))
    elif checkpoints.steps or not last_sound:
        yield NextStep("No checkpoint is known to be from before the trouble, so start again from the model.")
    else:
        yield NextStep(f"Resume from a checkpoint of step {last_sound} or earlier. None was found.")


def turn_on(timeline: Timeline, is_suspect: bool, has_plugin: bool, corrects: bool = False) -> Iterator[NextStep]:
    """The mismatch `is_suspect` if it led, is too large, or the guard had a fault."""
    if timeline.mismatch in ("followed", "unrelated"):
        yield NextStep(
            "Look at the training first: its learning rate, its reward function and its data. Nothing here shows that "
            "correcting the mismatch would have prevented the turn."
        )
    elif is_suspect and corrects:
        yield NextStep("Save captures, from which tim doctor can name the cause:", (_CAPTURE,))
    elif is_suspect:
        text = (
            f"Turn on the recipe auto{', if it is not on' if has_plugin else ''}. It checks each weight sync, removes "
            "what mismatch it can and weights the rest. Save captures too, from which tim doctor can name the cause:"
        )
        yield NextStep(text, (f"+tim@tim=auto {_CAPTURE}",))
        return
    if not has_plugin:
        text = "Measure the mismatch and check each weight sync in the next launch, with no change to the update:"
        yield NextStep(text, ("+tim@tim=monitor",))


def probe(timeline: Timeline, checkpoints: Checkpoints) -> NextStep:
    """The probe runs on a checkpoint from each side of the turn, or else on the first and the last."""
    steps = sorted(checkpoints.steps)
    earlier = steps[:1] if timeline.resume_from is None else [timeline.resume_from]
    later = [step for step in steps if timeline.turned_at is not None and step >= timeline.turned_at][:1] or steps[-1:]
    chosen: list[int | str] = [*sorted({*earlier, *later})] or ["N"]
    text = (
        "Measure the mismatch on the checkpoints. This shows what their rounding and routing give on the built-in "
        "engine, or with --url on your own; it cannot show a weight sync that failed in the run."
    )
    if not checkpoints.are_here:
        text += " Pass --checkpoints FOLDER where they are, for the merge that Megatron's or LoRA's need first."
    commands = tuple(command for step in chosen for command in checkpoints.probe_commands(step))
    return NextStep(text + _placeholder(checkpoints), commands)


def _placeholder(checkpoints: Checkpoints) -> str:
    if checkpoints.folder:
        return ""
    return " CHECKPOINTS stands for trainer.default_local_dir."
