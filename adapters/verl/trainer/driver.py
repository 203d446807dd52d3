"""What the hooks on both of veRL's trainers share: start-up, and the exchange with the workers around an update."""

import inspect
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from tim_adapters.verl import launch, workers
from tim_adapters.verl.actor import alignment, loss
from tim_adapters.verl.agent import trace as agent_trace
from tim_adapters.verl.compat import require_method, require_supported_verl
from tim_adapters.verl.settings import alignment as alignment_settings
from tim_adapters.verl.settings import conflicts
from tim_adapters.verl.settings import guard as guard_settings
from tim_adapters.verl.trainer import guard
from tim_plugin import TimError, __version__
from tim_plugin.corrections.registry import LOSSES
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.data.tally import Sums
from tim_plugin.run import Run

# These average over sequences whatever `loss_agg_mode` says.
_SEQUENCE_MEAN_LOSSES = ("sapo", "geo_mean")


class Driver:
    def __init__(self, config: DictConfig, hooks: type) -> None:
        require_supported_verl()
        for name, hook in inspect.getmembers(hooks, inspect.isfunction):
            if name in vars(hooks):
                require_method(hooks.__base__, name, *inspect.signature(hook).parameters)
        self.settings = launch.prepare(config)
        self._config = config
        self.layout = alignment.find_layout(config) if self.settings.routing_replay else None
        self._actors: list[Any] = []
        self._unchecked_servers: list[Any] = []
        self._seconds = 0.0
        actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
        per_sequence = actor.loss_agg_mode.startswith("seq-") or conflicts.loss_mode(config) in _SEQUENCE_MEAN_LOSSES
        sampling = {"temperature": rollout.temperature, "top_p": float(rollout.top_p), "top_k": max(rollout.top_k, 0)}
        facts = sampling | guard_settings.facts(config)
        folder = guard_settings.anomaly_dir(config, self.settings)
        self._run = Run(self.settings, "sequences" if per_sequence else "tokens", facts, folder)
        self._guard = guard.Guard(config, self._run) if self.settings.guard != "none" else None

    @contextmanager
    def attached(self, trainer: Any, agent_loop_manager: Any) -> Iterator[None]:
        """Set up every worker, for the duration of `fit`."""
        tim, config, self._actors = self.settings, self._config, trainer.actor_rollout_wg.workers
        agents = getattr(agent_loop_manager, "agent_loop_workers", [])
        for switch in ("token_passthrough", "routing_replay", "sampling_replay"):
            if not agents and getattr(tim, switch):
                raise TimError(
                    f"{type(agent_loop_manager).__name__} has no agent_loop_workers, so its engine calls cannot be "
                    f"followed. Set ++tim.{switch}=false"
                )
        managers = (getattr(trainer, name, None) for name in ("llm_server_manager", "standalone_server_manager"))
        roles = {
            "training worker": self._actors,
            "agent-loop worker": agents,
            "rollout server": [server for manager in managers if manager for server in manager.server_handles],
        }
        workers.confirm_versions(roles)
        block, sets = OmegaConf.to_container(config.tim, resolve=True), alignment_settings.replays_sets(config, tim)
        workers.call_each(self._actors, loss.install, block)
        if tim.routing_replay or tim.fp32_lm_head or sets:
            workers.call_each(self._actors, alignment.install_trainer, block, self.layout, sets)
        temperature = alignment_settings.folded_temperature(config, tim)
        wanted = agent_trace.Wanted(self.layout, sets, temperature, tim.token_passthrough)
        workers.call_each(agents, agent_trace.install, wanted, tim.agent)
        alignment.install_servers(roles["rollout server"], config, tim)
        self._unchecked_servers = roles["rollout server"]
        if self._guard:
            self._guard.attach(trainer)
        print(self._summary(roles), flush=True)
        try:
            yield
        finally:
            self._run.close()

    def check_servers(self, tokenizer: Any) -> None:
        """Once, when the servers have their first weights."""
        servers, self._unchecked_servers = self._unchecked_servers, []
        alignment.check_server_heads(servers, self._config, self.settings, tokenizer)

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - started

    def before_update(self, rollouts: Rollouts, step: int) -> Tensor:
        weights = self._run.before_update(rollouts, step)
        if self._guard:
            self._guard.check_filter()
        return weights

    def after_update(self) -> None:
        with self.timed():
            answers = workers.call_each(self._actors, _drain)
            reports = [report for report, _ in answers if report]
            first_log_probs = {row: values for report in reports for row, values in report.first_log_probs.items()}
            self._run.after_update(
                [*(report.sums for report in reports), *(sums for _, sums in answers)], first_log_probs
            )
        self._seconds += max(report.seconds for report in reports)

    def end_step(self) -> dict[str, float]:
        with self.timed():
            metrics = self._run.end_step()
        metrics["tim/seconds"], self._seconds = self._seconds, 0.0
        return metrics

    def _summary(self, roles: Mapping[str, list[Any]]) -> str:
        tim, mode, capture = self.settings, conflicts.loss_mode(self._config), self._run.capture
        confirmed = ", ".join(f"{len(actors)} {role}{'s' * (len(actors) != 1)}" for role, actors in roles.items())
        lines = [("rollout", f"log-probs from {self._config.actor_rollout_ref.rollout.name}")]
        if tim.token_passthrough:
            lines.append(("both", "token_passthrough: trained ids are checked against the engine's"))
        if tim.agent:
            lines.append(("rollout", f"agent: {tim.agent.function}, through an OpenAI endpoint on loopback"))
        if self.layout:
            shape = f"top {self.layout.top_k} of {self.layout.experts} experts in {len(self.layout.moe_layers)} layers"
            lines.append(("both", f"routing_replay: the engine's {shape}"))
        if tim.fp32_lm_head:
            lines.append(("both", "fp32_lm_head: the output projection runs in float32"))
        if tim.sampling_replay:
            over = "engine's kept tokens" if alignment_settings.replays_sets(self._config, tim) else "whole vocabulary"
            lines.append(("both", f"sampling_replay: log-probs are after the temperature, over the {over}"))
        if tim.bypass:
            lines.append(("trainer", "bypass: no recompute; mismatch is measured on the first mini-batch"))
        for needs_policy, when in ((False, "on the whole batch"), (True, "in each forward pass")):
            for method, options in tim.active_corrections(needs_policy):
                lines.append(("trainer", f"{_call(method.name, options)} {when}"))
        if mode in LOSSES:
            lines.append(("trainer", f"loss {_call(mode, conflicts.loss_options(tim, mode))}"))
        lines.append(("trainer", f"denominator: {tim.denominator}" if tim.corrections else "no tim correction"))
        lines.append(("trainer", "metrics under tim/ at every step"))
        lines.append(("both", f"guard: {self._guard.summary() if self._guard else 'off'}"))
        where = f"{socket.gethostname()}:{capture.directory}" if capture else "off (++tim.capture.dir=FOLDER)"
        lines.append(("trainer", f"capture: {where}"))
        heading = f"tim-plugin {__version__} is on; same version on {confirmed}"
        return "\n".join([heading, *(f"  tim | {side:<7} | {text}" for side, text in lines)])


def _drain(process: Any) -> tuple[loss.Report | None, Sums]:
    return loss.drain(process), alignment.drain_trainer(process)


def require_log_probs(fields: Any) -> None:
    if "rollout_log_probs" not in fields:
        raise TimError(
            "the rollouts carry no log-probs. The agent loop has to return the engine's as "
            "AgentLoopOutput.response_logprobs, one for each response id."
        )


def _call(name: str, options: Mapping[str, Any]) -> str:
    return f"{name}({', '.join(f'{option}={value}' for option, value in options.items())})"
