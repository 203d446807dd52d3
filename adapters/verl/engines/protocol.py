"""What the plugin needs to know of a rollout engine."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

from ray.actor import ActorHandle
from torch import Tensor

from tim_adapters.verl import workers
from tim_adapters.verl.engines.disaggregation import with_decoders
from tim_adapters.verl.engines.held import read_servers
from tim_adapters.verl.engines.live import Access, ServerSide
from tim_adapters.verl.settings import ROOT, SWITCHES, Launch
from tim_plugin.doctor.live.sides import EngineSide
from tim_plugin.engine.selftest import TracedRollout
from tim_plugin.errors import TimError
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.guard.weights.refresh import Joins
from tim_plugin.hf.quantization import Scheme
from tim_plugin.remote.protocol import Query

Servers = Sequence[ActorHandle]
NamedServers = Mapping[str, ActorHandle]
# For each server, by name, the fingerprint of each of its ranks.
Held = dict[str, list[Fingerprint]]


class Engine(Protocol):
    """The defaults are those of an engine that the plugin does not know, whose log-probs it can only measure."""

    # Whether the float32 head is switched on from afar, so that only its log-probs can confirm it.
    needs_head_check: bool = True

    def configure(self, launch: Launch) -> None:
        """At start-up: derive the engine's own settings from the alignment switches, or refuse them."""
        name = launch.get("rollout.name")
        launch.refuse(
            (*SWITCHES, "exact"), f"the rollout engine {name!r}", f"Set {ROOT}.rollout.name to vllm or sglang"
        )

    def records_sets(self, launch: Launch) -> bool:
        """Returns whether it is to return the tokens that top-p and top-k kept, for the trainer to normalise over."""
        return launch.tim.sampling_replay == "kept_set"

    def scheme(self, launch: Launch) -> Scheme | None:
        """Returns how it holds the weights, or None if they are not quantised.

        It refuses a scheme that is not known.
        """
        return None

    def folded_temperature(self, launch: Launch) -> float:
        """Returns the temperature that the engine's head applies, so that the log-probs of a prompt have it too."""
        return 1.0

    def align(self, servers: Servers, launch: Launch) -> None:
        """Once the servers run: do what no setting can, and check that the settings arrived."""
        return

    def self_test(
        self, server: ActorHandle, launch: Launch, prompts: list[list[int]], buffers: dict[str, Tensor]
    ) -> tuple[TracedRollout, str]:
        """Returns what the server samples in exact mode once it has the trainer's `buffers`, and how it runs, for the
        log.
        """
        raise TimError(f"exact mode does not run in the engine {launch.get('rollout.name')!r}")

    def follow_images(self, servers: Servers) -> None:
        """For a model that takes images: have each answer say what the engine made of them."""
        return

    def head_check_unsupported_reason(self, launch: Launch) -> str | None:
        """Returns why it cannot score a prompt, which is how its head is checked."""
        return None

    def stop_params(self, query: Query) -> dict[str, object]:
        """Without these it samples on past a stop, and the proxy cuts its tokens there."""
        return {}

    def sync_unsupported_reason(self, launch: Launch) -> str | None:
        """Returns why its weights cannot be read. If they can, the next two are called."""
        return f"it cannot read the weights of the engine {launch.get('rollout.name')!r}"

    def enable_reading(self, launch: Launch) -> None:
        """This is called at start-up."""
        return

    def read_weights(self, servers: NamedServers, refreshed: Joins | None = None) -> Held:
        """Each server has to be awake. Given copies to be `refreshed`, it first derives them again."""
        return {}

    @staticmethod
    async def abort(server: Any, request_id: str) -> None:
        """This runs in a server's event loop. Without this, a request that is late has to end by itself."""
        return

    def live_side(self, access: Access, launch: Launch) -> EngineSide:
        """Returns the engine's side of a live diagnosis."""
        return ServerSide(access, self.folded_temperature(launch), self.abort, None)


def is_readable(engine: Engine, launch: Launch) -> bool:
    """Returns whether the plugin's code is to run inside the engine, to read its weights or its activations."""
    is_wanted = launch.tim.guard != "none" or bool(launch.tim.diagnose.steps) or launch.tim.exact
    return is_wanted and not engine.sync_unsupported_reason(launch)


def read_ranks(servers: NamedServers, ask: Callable[[Any], Awaitable[list[str]]]) -> Held:
    """`ask(server)` gives each rank's fingerprint as text. A prefill server's decoders are read too."""
    replicas = with_decoders(list(servers.values()), workers.STEP_SECONDS)
    every = {
        f"{name}'s decoder {index - 1}" if index else name: server
        for name, replica in zip(servers, replicas, strict=True)
        for index, server in enumerate(replica)
    }
    return dict(zip(every, read_servers(list(every.values()), ask), strict=True))
