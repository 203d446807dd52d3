"""What a run prints at start-up: each thing that is on, and on which side."""

import socket
from collections.abc import Mapping, Sized
from pathlib import Path

from tim_adapters.verl import compat
from tim_adapters.verl.engines.known import engine_named
from tim_adapters.verl.settings import Launch, conflicts, line
from tim_adapters.verl.trainer.setup import Setup
from tim_plugin import __version__
from tim_plugin.corrections.registry import LOSSES
from tim_plugin.data.capture import CaptureWriter


def summary(
    launch: Launch,
    roles: Mapping[str, Sized],
    setup: Setup,
    guard: Mapping[str, str],
    capture: CaptureWriter | None,
    request: Path,
) -> str:
    tim = launch.tim
    mode = conflicts.loss_mode(launch.config)
    confirmed = ", ".join(f"{len(actors)} {role}{'s' if len(actors) != 1 else ''}" for role, actors in roles.items())
    lines = [("rollout", f"log-probs from {launch.get('rollout.name')}")]
    if tim.token_passthrough and setup.follows_agents:
        lines.append(("both", "token_passthrough: trained ids are checked against the engine's"))
    if setup.images:
        lines.append(("both", "images: each row's digests, order, sizes, placeholder tokens and positions are checked"))
        lines.append(("both", "images: video and audio are unchecked, as are the positions of a row that has video"))
    if tim.agent:
        lines.append(("rollout", f"agent: {tim.agent.function}, through an OpenAI endpoint on loopback"))
    if layout := setup.layout:
        shape = f"top {layout.top_k} of {layout.experts} experts in {len(layout.moe_layers)} layers"
        lines.append(("both", f"routing_replay: the engine's {shape}"))
    if tim.fp32_lm_head:
        lines.append(("both", "fp32_lm_head: the output projection runs in float32"))
    if tim.sampling_replay:
        over = "engine's kept tokens" if setup.replays_sets else "whole vocabulary"
        lines.append(("both", f"sampling_replay: log-probs are after the temperature, over the {over}"))
    if tim.sampling_replay == "kept_set" and launch.get("rollout.top_k") > 0:
        lines.append(("rollout", f"sampling_replay: a set is bounded by top_k={launch.get('rollout.top_k')}"))
    if tim.fp32_router:
        lines.append(("both", "fp32_router: the routers' logits are float32"))
    if tim.fp16:
        lines.append(("both", "fp16: float16 arithmetic, with loss scaling in the trainer"))
    if tim.match_quantization and (scheme := engine_named(launch.get("rollout.name")).scheme(launch)):
        lines.append(("trainer", f"match_quantization: {scheme.format.description}"))
    if tim.score_centering:
        if "tis" in tim.corrections:
            rule = _call("tis", tim.corrections["tis"])
        else:
            rule = "no weight"
        lines.append(("both", f"score_centering: the loss, over the engine's top {launch.top_log_probs}, with {rule}"))
    if tim.bypass:
        lines.append(("trainer", "bypass: no recompute; mismatch is measured on the first mini-batch"))
        for key in conflicts.skipped_under_bypass(launch.config):
            lines.append(
                ("trainer", f"veRL skips rollout_correction.{key} under bypass, unless the loss is bypass_mode")
            )
    for needs_policy, when in ((False, "on the whole batch"), (True, "in each forward pass")):
        for method, options in tim.active_corrections(needs_policy):
            lines.append(("trainer", f"{_call(method.name, options)} {when}"))
    if mode in LOSSES:
        lines.append(("trainer", f"loss {_call(mode, conflicts.loss_options(tim, mode))}"))
    lines.append(("trainer", f"denominator: {tim.denominator}" if tim.corrections else "no tim correction"))
    lines.append(("trainer", "metrics under tim/ at every step"))
    lines += [("both", f"{key}: {state}") for key, state in guard.items()]
    if tim.on_incident:
        lines.append(("trainer", f"on_incident: {tim.on_incident}"))
    occasions = []
    if tim.diagnose.on_anomaly is True and tim.guard != "none":
        occasions.append("at an anomaly")
    elif tim.diagnose.on_anomaly and tim.guard == "stop":
        occasions.append("before the guard stops the run")
    occasions += [f"at step {step}" for step in tim.diagnose.steps]
    occasions.append(f"when you create the file {socket.gethostname()}:{request}")
    lines.append(("both", f"diagnose: {', '.join(occasions)}"))
    if capture:
        where = f"{socket.gethostname()}:{capture.directory}"
    else:
        where = "off (++tim.capture.dir=FOLDER)"
    lines.append(("trainer", f"capture: {where}"))
    heading = f"tim-plugin {__version__} is on, in veRL {compat.version()}; same version on {confirmed or 'no worker'}"
    return "\n".join([heading, *(line(side, text) for side, text in lines)])


def _call(name: str, options: Mapping[str, object]) -> str:
    return f"{name}({', '.join(f'{option}={value}' for option, value in options.items())})"
