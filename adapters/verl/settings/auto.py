"""`+tim@tim=auto`: turns on each feature that applies to a launch and can work in it."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tim_adapters.verl import compat
from tim_adapters.verl.fields import BUILT_IN
from tim_adapters.verl.settings import Launch, conflicts, device, megatron
from tim_adapters.verl.settings.precision import check_layers
from tim_adapters.verl.settings.run_info import read_run_info
from tim_plugin import TimError, use_fp32_lm_head
from tim_plugin.align.token_scores import NEEDS_WHOLE_LOGITS, skeleton_logit_scaling
from tim_plugin.config.recipes import load_recipes
from tim_plugin.hf.routers import route_layout
from tim_plugin.hf.types import Model

Block = dict[str, Any]
_ROUTES = "routing_replay"
_HEAD = "fp32_lm_head"
_SETS = "sampling_replay"
_MATCH = "match_quantization"
# The part of a refusal that advises what `auto` has just done.
_ADVICE = re.compile(r"^tim\.\w+ does |, or set \+\+tim\.\w+=false$|\. Switch \w+ off$")


class Decision(NamedTuple):
    feature: str
    is_on: bool
    reason: str


def choose(
    launch: Launch, given: Block, attempt: Callable[[Block], object], reads_model: bool
) -> tuple[Block, list[Decision]]:
    """The keys that are `given` stay. `attempt` raises the refusal that a named recipe with some keys would get."""
    block = dict(given)
    decisions = []
    unfit = _unfit_for_model(launch) if reads_model else {}
    unfit |= device.unproved(launch) | _costs_memory(launch) | _unfit_for_launch(launch, given)
    if _sets_cost_memory(launch, given, unfit):
        unfit.setdefault(_SETS, "it would disable the fused kernel, and so need more memory than veRL")
    corrections = given.get("corrections") or {}
    features: dict[str, tuple[Block, str]] = {
        _SETS: (
            {_SETS: "kept_set" if given.get("score_centering") else True},
            "top-p or top-k is set",
        ),  # first, since exact mode may be refused without it
        "token_passthrough": ({"token_passthrough": True}, "the trained ids are checked against the engine's"),
        _HEAD: ({_HEAD: True}, "both sides can compute it"),
        _ROUTES: ({_ROUTES: True}, "the model has experts"),
        _MATCH: ({_MATCH: True}, "the rollout is quantised"),
        "tis": ({"corrections": {**load_recipes("tis").corrections, **corrections}}, "it corrects what is left"),
    }
    for feature, (keys, benefit) in features.items():
        if feature in given or feature in corrections:
            value = given.get(feature, corrections.get(feature))
            decisions.append(Decision(feature, value is not None and value is not False, "as you set it"))
            continue
        if feature not in unfit:
            try:
                attempt(block | keys)
                block |= keys | {"implied": [*block.get("implied", ()), feature]}
            except TimError as error:
                unfit[feature] = _reason(error)
        decisions.append(Decision(feature, feature not in unfit, unfit.get(feature, benefit)))
    if "token_passthrough" in unfit:  # the one feature that is on by default
        block.setdefault("token_passthrough", False)
    return block, decisions


def _unfit_for_launch(launch: Launch, given: Mapping[str, object]) -> dict[str, str]:
    """Returns what has nothing to do in this launch, and what would be found not to work only once the workers are
    up.
    """
    get = launch.get
    unfit: dict[str, str] = {}
    if manager := get("rollout.agent.agent_loop_manager_class"):
        unfit |= dict.fromkeys(("token_passthrough", _ROUTES, _SETS), f"{manager} may not use veRL's engine client")
    if get(f"actor.{get('actor.strategy')}.router_replay.mode") == "R3":
        unfit[_ROUTES] = "the launch replays routes already, with veRL's own R3"
    if not launch.truncates:
        unfit[_SETS] = "neither top-p nor top-k is set"
    if not read_run_info(launch).quantization:
        unfit[_MATCH] = "the rollout is not quantised"
    if given.get("exact"):
        unfit |= dict.fromkeys((_HEAD, _ROUTES), "exact mode already removes this mismatch")
    if own := conflicts.launch_correction(launch.config):
        unfit["tis"] = f"the launch brings its own correction, {own}"
    elif given.get("bypass"):
        unfit["tis"] = "bypass leaves it nothing to correct"
    return unfit


def _costs_memory(launch: Launch) -> dict[str, str]:
    """Megatron widens its logits anyway. On FSDP, ours are the smaller only where they never exist whole."""
    get = launch.get
    if get("actor.strategy") == "megatron":
        return {}
    if get("actor.calculate_sum_pi_squared") or (launch.distills and compat.distills_top_k(launch.config)):
        return {_HEAD: "the loss reads whole logits, which would take more memory in float32"}
    if get("model.lora_rank") and "lm_head" in str(get("model.target_modules")):
        return {_HEAD: NEEDS_WHOLE_LOGITS}
    return {}


def _sets_cost_memory(launch: Launch, given: Block, unfit: Mapping[str, str]) -> bool:
    """The built-in engine's sets need whole logits, or else FSDP's float32 head."""
    if launch.get("rollout.name") != BUILT_IN or given.get("exact") or given.get("score_centering"):
        return False
    has_head = given.get(_HEAD, _HEAD not in unfit) and launch.get("actor.strategy") != "megatron"
    return launch.get("model.use_fused_kernels") and not has_head


def _unfit_for_model(launch: Launch) -> dict[str, str]:
    try:
        model = compat.model_skeleton(launch.config)
    except Exception as error:  # a model's own code may need what only the workers have
        return dict.fromkeys((_HEAD, _ROUTES, _MATCH), f"the driver cannot look at the model: {error}")
    unfit = {}
    for feature, check in ((_HEAD, _check_head), (_ROUTES, _check_routes), (_MATCH, check_layers)):
        try:
            check(launch, model)
        except TimError as error:
            unfit[feature] = _reason(error)
    return unfit


def _check_head(launch: Launch, model: Model) -> None:
    use_fp32_lm_head(model)
    if launch.get("actor.strategy") == "megatron":
        return
    try:
        scaling = skeleton_logit_scaling(model)
    except Exception:  # its forward pass needs real values, so the workers' first one has to tell
        return
    if scaling is None:
        raise TimError(NEEDS_WHOLE_LOGITS)


def _check_routes(launch: Launch, model: Model) -> None:
    layout = route_layout(model)
    if launch.get("actor.strategy") == "megatron":
        transformer = megatron.from_bridge(launch, model.config, layout)
        megatron.require_supported(_ROUTES, transformer)
        megatron.require_layout(transformer, layout)


def _reason(error: TimError) -> str:
    return _ADVICE.sub(lambda match: "it does " if match.start() == 0 else "", str(error))
