"""Fits a named recipe to a launch: what it leaves to veRL, and what it adds under top-p or top-k."""

from collections.abc import Callable, Mapping
from typing import Any

from tim_adapters.verl.settings import Launch, conflicts
from tim_plugin import TimError


def corrects(block: Mapping[str, Any]) -> bool:
    """Returns whether these settings make the update depend on the rollout's log-probs."""
    corrections = block.get("corrections")
    switches = [*corrections.values()] if isinstance(corrections, dict) else []
    switches += [block.get("bypass"), block.get("score_centering")]
    return any(switch is not None and switch is not False for switch in switches)


def give_way(launch: Launch, block: dict[str, Any]) -> list[str]:
    """Takes out of `block` what veRL does by itself. Returns a line for each such part."""
    notes = []
    if theirs := conflicts.replacement_for_tis(launch.config, block):
        block["corrections"]["tis"] = None
        notes.append(f"{theirs} takes the place of the recipe's tis")
    # `auto` keeps the plugin's head, which is known to need no more memory than the stock one.
    names_head = block.get("fp32_lm_head") is True and "fp32_lm_head" not in block.get("implied", ())
    if names_head and conflicts.has_own_head(launch.config, block):
        block["fp32_lm_head"] = False
        launch.set(conflicts.VERL_HEAD, "float32")
        notes.append(f"{conflicts.VERL_HEAD}=float32, veRL's own head, takes the place of fp32_lm_head")
    return notes


def add_sampling_replay(launch: Launch, block: dict[str, Any], attempt: Callable[[dict], object]) -> str | None:
    """Adds it to `block`, or returns why it cannot work. `attempt` raises the refusal that some settings would get."""
    if manager := launch.get("rollout.agent.agent_loop_manager_class"):
        return f"{manager} may not use veRL's engine client. If it does, set ++tim.sampling_replay=true"
    is_centred = block.get("score_centering") not in (None, False)
    keys = {
        "sampling_replay": "kept_set" if is_centred else True,
        "implied": [*block.get("implied", ()), "sampling_replay"],
    }
    try:
        attempt(block | keys)
    except TimError as error:
        attempt(block)  # the recipe's own fault is refused as such
        return str(error)
    block |= keys
    return None
