"""The built-in engine under veRL, seen from the launcher and the driver."""

from omegaconf import DictConfig
from ray.actor import ActorHandle
from torch import Tensor

from tim_adapters.verl import workers
from tim_adapters.verl.engines.built_in.live import BuiltInSide
from tim_adapters.verl.engines.live import Access
from tim_adapters.verl.engines.protocol import Engine, Held, NamedServers, Servers
from tim_adapters.verl.engines.schemes import dtype_of
from tim_adapters.verl.fields import BUILT_IN
from tim_adapters.verl.settings import ROOT, Launch
from tim_plugin import TimError
from tim_plugin.engine.selftest import TracedRollout
from tim_plugin.errors import suggest
from tim_plugin.guard.weights.refresh import Joins
from tim_plugin.hf.quantization import FORMATS, Scheme, built_in_scheme


class BuiltIn(Engine):
    needs_head_check = False

    def configure(self, launch: Launch) -> None:
        if launch.tim.exact:
            launch.set(f"rollout.engine_kwargs.{BUILT_IN}.exact", True)
            for key in ("tensor_model_parallel_size", "data_parallel_size", "expert_parallel_size"):
                launch.set(f"rollout.{key}", 1)
        check_rollout(launch.get("rollout"))

    def align(self, servers: Servers, launch: Launch) -> None:
        options = (launch.tim.fp32_lm_head, launch.tim.fp32_router, self.records_sets(launch), launch.top_log_probs)
        workers.wait([server.align.remote(*options) for server in servers])

    def self_test(
        self, server: ActorHandle, launch: Launch, prompts: list[list[int]], buffers: dict[str, Tensor]
    ) -> tuple[TracedRollout, str]:
        [(evidence, has_graphs)] = workers.wait([server.self_test.remote(buffers)])
        return evidence, f"the built-in engine, {'with' if has_graphs else 'without'} CUDA graphs"

    def records_sets(self, launch: Launch) -> bool:
        return bool(launch.tim.sampling_replay)

    def scheme(self, launch: Launch) -> Scheme | None:
        name = launch.get("rollout.quantization")
        return built_in_scheme(name, dtype_of(launch)) if name else None

    def sync_unsupported_reason(self, launch: Launch) -> None:
        return None

    def read_weights(self, servers: NamedServers, refreshed: Joins | None = None) -> Held:
        held = workers.wait([server.fingerprint.remote() for server in servers.values()], workers.STEP_SECONDS)
        return {name: [fingerprint] for name, fingerprint in zip(servers, held, strict=True)}

    def live_side(self, access: Access, launch: Launch) -> BuiltInSide:
        return BuiltInSide(access)


def check_rollout(rollout: DictConfig) -> None:
    for key in ("tensor_model_parallel_size", "data_parallel_size"):
        if rollout[key] != 1:
            raise TimError(f"the built-in engine splits a model only by layers. Set {ROOT}.rollout.{key}=1")
    stages = rollout.pipeline_model_parallel_size
    if rollout.n_gpus_per_node % stages:
        raise TimError(
            f"the built-in engine keeps its {stages} stages on one node, which has {rollout.n_gpus_per_node} devices. "
            f"Set {ROOT}.rollout.pipeline_model_parallel_size to a divisor of that"
        )
    if rollout.quantization is not None and rollout.quantization not in FORMATS:
        raise TimError(
            f"the built-in engine has no {ROOT}.rollout.quantization={rollout.quantization}. "
            f"{suggest(str(rollout.quantization), FORMATS)}"
        )
