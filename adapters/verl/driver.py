"""What the hooks on both of veRL's trainers share: start-up, and the exchange with the workers around an update."""

import inspect
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from tim_adapters.verl import agent_trace, conflicts, launch, loss, sglang_routes, workers
from tim_adapters.verl.support import require_method, require_supported_verl
from tim_plugin import TimError, __version__
from tim_plugin.registry import LOSSES
from tim_plugin.rollouts import Rollouts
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
        self._actors: list[Any] = []
        self._seconds = 0.0
        actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
        per_sequence = actor.loss_agg_mode.startswith("seq-") or conflicts.loss_mode(config) in _SEQUENCE_MEAN_LOSSES
        sampling = {"temperature": rollout.temperature, "top_p": float(rollout.top_p), "top_k": max(rollout.top_k, 0)}
        self._run = Run(self.settings, "sequences" if per_sequence else "tokens", sampling)

    @contextmanager
    def attached(self, trainer: Any, agent_loop_manager: Any) -> Iterator[None]:
        """Set up every worker, for the duration of `fit`."""
        self._actors = trainer.actor_rollout_wg.workers
        agents = getattr(agent_loop_manager, "agent_loop_workers", [])
        if not agents and self.settings.token_passthrough:
            raise TimError(
                f"{type(agent_loop_manager).__name__} has no agent_loop_workers, so its tokens cannot be checked. "
                "Set ++tim.token_passthrough=false"
            )
        managers = (getattr(trainer, name, None) for name in ("llm_server_manager", "standalone_server_manager"))
        roles = {
            "training worker": self._actors,
            "agent-loop worker": agents,
            "rollout server": [server for manager in managers if manager for server in manager.server_handles],
        }
        workers.confirm_versions(roles)
        workers.call_each(self._actors, loss.install, OmegaConf.to_container(self._config.tim, resolve=True))
        workers.call_each(agents, agent_trace.install)
        rollout = self._config.actor_rollout_ref.rollout
        if rollout.name == "sglang" and rollout.enable_rollout_routing_replay:
            workers.call_each(roles["rollout server"], sglang_routes.install)
        print(self._summary(roles), flush=True)
        try:
            yield
        finally:
            self._run.close()

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - started

    def before_update(self, rollouts: Rollouts, step: int) -> Tensor:
        return self._run.before_update(rollouts, step)

    def after_update(self) -> None:
        with self.timed():
            reports = [report for report in workers.call_each(self._actors, loss.drain) if report]
            first_log_probs = {row: values for report in reports for row, values in report.first_log_probs.items()}
            self._run.after_update([report.sums for report in reports], first_log_probs)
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
        if tim.bypass:
            lines.append(("trainer", "bypass: no recompute; mismatch is measured on the first mini-batch"))
        for needs_policy, when in ((False, "on the whole batch"), (True, "in each forward pass")):
            for method, options in tim.active_corrections(needs_policy):
                lines.append(("trainer", f"{_call(method.name, options)} {when}"))
        if mode in LOSSES:
            lines.append(("trainer", f"loss {_call(mode, conflicts.loss_options(tim, mode))}"))
        lines.append(("trainer", f"denominator: {tim.denominator}" if tim.corrections else "no tim correction"))
        lines.append(("trainer", "metrics under tim/ at every step"))
        where = f"{socket.gethostname()}:{capture.directory}" if capture else "off (++tim.capture.dir=FOLDER)"
        lines.append(("trainer", f"capture: {where}"))
        heading = f"tim-plugin {__version__} is on; same version on {confirmed}"
        return "\n".join([heading, *(f"  tim | {side:<7} | {text}" for side, text in lines)])


def require_log_probs(fields: Any) -> None:
    if "rollout_log_probs" not in fields:
        raise TimError(
            "the rollouts carry no log-probs. The agent loop has to return the engine's as "
            "AgentLoopOutput.response_logprobs, one for each response id."
        )


def _call(name: str, options: Mapping[str, Any]) -> str:
    return f"{name}({', '.join(f'{option}={value}' for option, value in options.items())})"
