"""The built-in engine under veRL, seen from the launcher and the driver."""

import ray
from omegaconf import DictConfig

from tim_adapters.verl.engines.built_in.live import BuiltInSide
from tim_adapters.verl.engines.live import Access
from tim_adapters.verl.engines.protocol import Engine, Held, NamedServers, Servers
from tim_adapters.verl.settings import ROOT, Launch
from tim_plugin import TimError
from tim_plugin.errors import suggest
from tim_plugin.hf.precision import QUANTIZATIONS


class BuiltIn(Engine):
    returns_sets, needs_head_check = True, False

    def configure(self, launch: Launch) -> None:
        check_rollout(launch.get("rollout"))

    def align(self, servers: Servers, launch: Launch) -> None:
        ray.get([server.align.remote(launch.tim.fp32_lm_head, launch.tim.sampling_replay) for server in servers])

    def sync_obstacle(self, launch: Launch) -> None:
        return None

    def read_weights(self, servers: NamedServers) -> Held:
        held = ray.get([server.fingerprint.remote() for server in servers.values()])
        return {name: [each] for name, each in zip(servers, held, strict=True)}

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
    if rollout.quantization is not None and rollout.quantization not in QUANTIZATIONS:
        raise TimError(
            f"the built-in engine has no {ROOT}.rollout.quantization={rollout.quantization}. "
            f"{suggest(str(rollout.quantization), QUANTIZATIONS)}"
        )
