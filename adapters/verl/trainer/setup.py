"""Switches the features on in a run's workers, and off again if one that the user did not name fails."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from tim_adapters.verl import compat, tiles, workers
from tim_adapters.verl.actor import alignment, loss
from tim_adapters.verl.agent import trace
from tim_adapters.verl.engines.known import engine_named
from tim_adapters.verl.engines.protocol import Servers
from tim_adapters.verl.settings import SWITCHES, Launch, conflicts
from tim_adapters.verl.trainer.images import AgentImages
from tim_plugin import TimConfig, TimError
from tim_plugin.config import AgentConfig, parse_config
from tim_plugin.data.routes import RouteLayout
from tim_plugin.errors import BrokenJobError, describe
from tim_plugin.failures import Failures
from tim_plugin.hf.routers import route_layout
from tim_plugin.log import logger

# What `alignment.install` switches on.
_IN_BACKEND = (*SWITCHES, "exact", "fp16")


class Samplers(NamedTuple):
    """The name of the agent loops' manager, its workers, and the rollout servers."""

    manager: str
    agents: Servers
    servers: Servers

    @classmethod
    def of(cls, manager: object, servers: Servers) -> "Samplers":
        return cls(type(manager).__name__, getattr(manager, "agent_loop_workers", []), servers)


class Setup:
    """`tim` is the launch's config without the features that have been turned `off`."""

    def __init__(self, launch: Launch, failures: Failures) -> None:
        self.tim = launch.tim
        self.off: list[str] = []
        self.actors: Servers = []
        self.follows_agents = False
        self.images: AgentImages | None = None
        self._aligned: set[int] = set()
        self._launch = launch
        self._failures = failures
        self._engine = engine_named(launch.get("rollout.name"))
        self._layout: RouteLayout | None = None
        if self.tim.routing_replay:
            self._layout = route_layout(compat.model_skeleton(launch.config))

    @property
    def layout(self) -> RouteLayout | None:
        """Returns the layout of the routes, while they are replayed."""
        return self._layout if self.tim.routing_replay else None

    @property
    def replays_sets(self) -> bool:
        return self._engine.records_sets(Launch(self._launch.config, self.tim))

    def install(self, actors: Servers, samplers: Samplers) -> dict[str, Servers]:
        """Returns the actors, by their role, that have confirmed their version.

        The backends come last, so that they get only what the engine and the agent loops can supply.
        """
        self.actors = actors
        roles = {"training worker": actors, "agent-loop worker": samplers.agents, "rollout server": samplers.servers}
        confirmed = self._confirm_versions(roles)
        with self._needed_by(self.tim.features, "the engines"):
            self._engine.align(samplers.servers, self._launch)
        followed = ["routing_replay", "score_centering", "agent", *(["sampling_replay"] if self.replays_sets else [])]
        with self._needed_by(followed, "the agent loops"):
            self._follow_agents(samplers)
        if self.images:
            with self._failures.contained("the engine's placeholder tokens are not checked", self.tim.guard == "stop"):
                self._engine.follow_images(samplers.servers)
        with self._needed_by([*self.tim.corrections, *self.tim.losses, "bypass", "score_centering"], "the loss"):
            workers.call_each(actors, loss.install, self._block())
        self._align_backends()
        return confirmed

    def turn_off(self, features: Iterable[str]) -> None:
        """Turns it off in the driver's own config.

        Corrections go with the engine's sets, without which their ratios are biased.
        """
        features = [feature for feature in features if feature in self.tim.features]
        if "sampling_replay" in features:
            features += filter(self.tim.falls_back, self.tim.corrections)
        if features:
            self.off += dict.fromkeys(features)
            self.tim = parse_config(self._block())
            logger.warning("Turned off for the rest of this run: %s.", ", ".join(dict.fromkeys(features)))

    def remove(self, feature: str) -> None:
        """Turn a feature off that the backends already have."""
        self.turn_off([feature])
        self._align_backends()

    def _block(self) -> dict[str, Any]:
        block: Any = OmegaConf.to_container(self._launch.config.tim, resolve=True)
        for feature in self.off:
            if feature in TimConfig.model_fields:
                block[feature] = False
            else:
                block["corrections"][feature] = None
        return block

    @contextmanager
    def _needed_by(self, features: Iterable[str], place: str) -> Iterator[None]:
        """A failure turns these features off. It ends the run if the user named one of them."""
        # An implied bypass is veRL's own, and needs nothing of ours.
        needing = [name for name in features if name in self.tim.features]
        needing = [name for name in needing if name != "bypass" or name not in self.tim.implied]
        is_fatal = self.tim.guard == "stop" or not all(map(self.tim.falls_back, needing))
        has_succeeded = False
        with self._failures.contained(f"it is not set up in {place}", is_fatal):
            yield
            has_succeeded = True
        if not has_succeeded:
            self.turn_off(needing)

    def _confirm_versions(self, roles: Mapping[str, Servers]) -> dict[str, Servers]:
        confirmed = {}
        for role, actors in roles.items():
            versions = None
            with self._failures.contained(f"its version is not checked on each {role}", self.tim.guard == "stop"):
                versions = workers.versions_of(actors)
            if versions is not None:
                workers.confirm_versions(role, versions)
                confirmed[role] = actors
        return confirmed

    def _follow_agents(self, samplers: Samplers) -> None:
        tim = self.tim
        if not samplers.agents:
            for switch in ("routing_replay", "sampling_replay", "score_centering", "token_passthrough"):
                if getattr(tim, switch):
                    raise TimError(
                        f"{samplers.manager} has no agent_loop_workers, so its engine calls cannot be "
                        f"followed. Set ++tim.{switch}=false"
                    )
        is_lenient = not tim.needs_sound_rollouts
        wanted = trace.Wanted(
            layout=self.layout,
            sets=self.replays_sets,
            checks_tokens=tim.token_passthrough,
            top=bool(tim.score_centering),
            optional=frozenset(filter(tim.falls_back, tim.features)),
            is_lenient=is_lenient,
            fills_log_probs=is_lenient and not conflicts.launch_correction(self._launch.config),
            keeps_images=tim.guard != "none" or bool(tim.capture.dir),
        )
        if any(workers.call_each(samplers.agents, _install_agents, wanted, tim.agent, bool(self._launch.tim.features))):
            self.images = AgentImages(samplers.agents, self._failures)
        self.follows_agents = True

    def _align_backends(self) -> None:
        """Aligns them on all ranks or on none."""
        if self.off:
            self._restore_backends()
        features = [feature for feature in self.tim.features if feature in _IN_BACKEND]
        if not features:
            return
        with self._needed_by(features, "the trainer's model"):
            if self.tim.match_quantization:
                scheme = self._engine.scheme(self._launch)
            else:
                scheme = None
            ranks = dict(enumerate(self.actors))
            engine = self._launch.get("rollout.name")
            errors = workers.errors_of(ranks, _align, self._block(), self.layout, self.replays_sets, scheme, engine)
            self._aligned = {rank for rank in ranks if rank not in errors or isinstance(errors[rank], TimeoutError)}
            for error in errors.values():
                raise error
        if features[0] in self.off:
            self._restore_backends()

    def _restore_backends(self) -> None:
        """Ranks that differ in their features would wait for each other in different collectives."""
        errors = workers.retried(dict(enumerate(self.actors)), alignment.uninstall)
        for rank in self._aligned.intersection(errors):
            if not isinstance(errors[rank], TimeoutError):  # a late call still comes before veRL's next one
                raise BrokenJobError(f"training rank {rank} cannot turn its features off: {describe(errors[rank])}")
        self._aligned = set()


def _align(process: object, *args: Any) -> None:
    """A rank on which this fails is left as it was."""
    try:
        alignment.install(process, *args)
    except Exception:
        alignment.uninstall(process)
        raise


def _install_agents(worker: object, wanted: trace.Wanted, agent: AgentConfig | None, adds_models: bool) -> bool:
    """Returns whether images are followed."""
    if adds_models:
        tiles.install_in_agent_loops(worker)
    follows_images = trace.install(worker, wanted)
    if agent:
        from tim_adapters.verl.agent import loop

        loop.install(worker, agent)
    return follows_images
