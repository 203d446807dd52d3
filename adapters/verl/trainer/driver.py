"""What the hooks on all of veRL's trainers share: start-up, and the exchange with the workers around an update."""

import functools
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from uuid import uuid4

import ray
import torch
from omegaconf import OmegaConf
from torch import Tensor

from tim_adapters.verl import compat, workers
from tim_adapters.verl.actor import alignment, loss
from tim_adapters.verl.agent import trace
from tim_adapters.verl.engines.known import engine_named
from tim_adapters.verl.engines.protocol import Servers
from tim_adapters.verl.settings import Launch, conflicts
from tim_adapters.verl.settings.facts import read_facts
from tim_adapters.verl.trainer.exact import ExactRun
from tim_adapters.verl.trainer.guard import GuardHooks
from tim_adapters.verl.trainer.live import LiveHooks
from tim_adapters.verl.trainer.summary import summary
from tim_plugin import TimError
from tim_plugin.align.head_check import log_probs_are_float32
from tim_plugin.config import AgentConfig
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.data.tally import Sums
from tim_plugin.guard.live import LiveJob
from tim_plugin.hf.routers import route_layout
from tim_plugin.hf.types import Tokenizer
from tim_plugin.log import logger
from tim_plugin.run import Run

# These average over sequences whatever `loss_agg_mode` says.
_SEQUENCE_MEAN_LOSSES = ("sapo", "geo_mean")
# Enough log-probs that they cannot all lie on a 16-bit grid by chance.
_PROBE_TOKENS = 24


class Samplers(NamedTuple):
    """The name of the agent loops' manager, its workers, and the rollout servers."""

    manager: str
    agents: Servers
    servers: Servers

    @classmethod
    def of(cls, manager: object, servers: Servers) -> "Samplers":
        return cls(type(manager).__name__, getattr(manager, "agent_loop_workers", []), servers)


class Driver:
    """`bypass` says whether the current batch goes without the recompute."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._engine, config, tim = (
            launch,
            engine_named(launch.get("rollout.name")),
            launch.config,
            launch.tim,
        )
        self.bypass, self.is_synchronous = tim.bypass, compat.is_synchronous(config)
        self.layout = route_layout(compat.model_skeleton(config)) if tim.routing_replay else None
        self.exact = ExactRun(launch) if tim.exact else None
        self._actors: Servers = []
        self._unchecked_servers: Servers = []
        self._counts: list[Sums] = []
        self._seconds = 0.0
        per_sequence = (
            launch.get("actor.loss_agg_mode").startswith("seq-") or conflicts.loss_mode(config) in _SEQUENCE_MEAN_LOSSES
        )
        self._run = Run(
            tim, read_facts(launch), "sequences" if per_sequence else "tokens", config.trainer.default_local_dir
        )
        self._guard = GuardHooks(launch, self._run.guard) if self._run.guard else None

    @contextmanager
    def attached(self, trainer: Any, agent_loop_manager: object) -> Iterator[None]:
        """Set up every worker, for the duration of `fit`."""
        self.attach(trainer, Samplers.of(agent_loop_manager, compat.rollout_servers(trainer)))
        try:
            yield
        finally:
            self.flush()

    def attach(self, trainer: Any, samplers: Samplers) -> None:
        launch, tim, self._actors = self._launch, self._launch.tim, trainer.actor_rollout_wg.workers
        manager, agents, servers = samplers
        for switch in ("token_passthrough", "routing_replay", "sampling_replay", "score_centering"):
            if not agents and getattr(tim, switch):
                raise TimError(
                    f"{manager} has no agent_loop_workers, so its engine calls cannot be "
                    f"followed. Set ++tim.{switch}=false"
                )
        roles = {"training worker": self._actors, "agent-loop worker": agents, "rollout server": servers}
        workers.confirm_versions(roles)
        block = OmegaConf.to_container(launch.config.tim, resolve=True)
        sets = self._engine.records_sets(launch)
        workers.call_each(self._actors, loss.install, block)
        scheme = self._engine.scheme(launch) if tim.match_quantization else None
        workers.call_each(self._actors, alignment.install, block, self.layout, sets, scheme)
        wanted = trace.Wanted(
            self.layout, sets, self._engine.folded_temperature(launch), tim.token_passthrough, bool(tim.score_centering)
        )
        workers.call_each(agents, _install_agents, wanted, tim.agent)
        self._engine.align(servers, launch)
        self._unchecked_servers = servers
        if self._guard:
            self._guard.attach(trainer.checkpoint_manager)
        live = LiveHooks(launch, trainer, self.layout, sets, self._guard.unwatched if self._guard else nullcontext)
        diagnoser = self._run.allow_diagnosis(functools.partial(self._open_live, live))
        guard = self._guard.summary() if self._guard else "off"
        logger.info(summary(launch, roles, wanted, guard, self._run.capture, diagnoser.request))

    def _open_live(self, live: LiveHooks, version: int) -> LiveJob:
        """The diagnosis replays routes too, so the step's own counts of them are put aside first."""
        self._counts = workers.call_each(self._actors, alignment.drain)
        return live.open(version)

    def flush(self) -> None:
        """Wait for the capture that is being written."""
        self._run.close()

    def check_servers(self, tokenizer: Tokenizer, awake: Servers | None = None) -> None:
        """Each once, when it is awake and has its first weights. By default, all are."""
        servers = [server for server in self._unchecked_servers if awake is None or server in awake]
        self._unchecked_servers = [server for server in self._unchecked_servers if server not in servers]
        if servers and self._launch.tim.fp32_lm_head and self._engine.needs_head_check:
            self._check_heads(servers, tokenizer)
        if servers and self.exact:
            self.exact.self_test(servers, self._actors)

    def _check_heads(self, servers: Servers, tokenizer: Tokenizer) -> None:
        """Score a few tokens on each server. A 16-bit head leaves its mark on the log-probs."""
        if obstacle := self._engine.head_check_obstacle(self._launch):
            logger.warning("The float32 head is switched on in the engine, but not checked there: %s.", obstacle)
            return
        prompt = tokenizer.encode(" ".join(map(str, range(_PROBE_TOKENS))))[:_PROBE_TOKENS]
        request = {"prompt_ids": prompt, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 2}}
        for output in ray.get([server.generate.remote(request_id=uuid4().hex, **request) for server in servers]):
            top_two = torch.tensor(output.extra_fields["prompt_logprobs"][:-1], dtype=torch.float64)
            if not log_probs_are_float32(top_two, self._engine.folded_temperature(self._launch)):
                raise TimError(
                    f"tim.fp32_lm_head is on, but {self._launch.get('rollout.name')}'s log-probs do not come from "
                    "float32 logits, so only the trainer would have them. Leave the engine's head unquantised and "
                    "without LoRA, or set ++tim.fp32_lm_head=false"
                )

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - started

    def before_update(self, rollouts: Rollouts, step: int) -> list[Tensor]:
        self._counts = []
        weights = self._run.before_update(rollouts, step)
        if self._counts:
            workers.call_each(self._actors, alignment.drain)
        if self._guard:
            self._guard.check_filter()
        return weights

    def after_update(self) -> None:
        with self.timed():
            answers = workers.call_each(self._actors, _drain)
            reports = [report for report, _ in answers if report]
            first_log_probs = {row: values for report in reports for row, values in report.first_log_probs.items()}
            counts = [*self._counts, *(sums for _, sums in answers)]
            self._run.after_update([*(report.sums for report in reports), *counts], first_log_probs)
        self._seconds += max(report.seconds for report in reports)

    def end_step(self, step: int) -> dict[str, float]:
        with self.timed():
            metrics = self._run.end_step()
        metrics["tim/seconds"], self._seconds = self._seconds, 0.0
        if self.exact:
            self.exact.end_step(metrics, step)
        return metrics


def _install_agents(worker: object, wanted: trace.Wanted, agent: AgentConfig | None) -> None:
    trace.install(worker, wanted)
    if agent:
        from tim_adapters.verl.agent import loop

        loop.install(worker, agent)


def _drain(process: object) -> tuple[loss.Report | None, Sums]:
    return loss.drain(process), alignment.drain(process)


def require_log_probs(fields: Container[str]) -> None:
    if "rollout_log_probs" not in fields:
        raise TimError(
            "the rollouts carry no log-probs. The agent loop has to return the engine's as "
            "AgentLoopOutput.response_logprobs, one for each response id."
        )
