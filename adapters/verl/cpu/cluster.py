"""Sets up a private, single-machine Ray for a CPU run, which talks to nothing beyond loopback."""

import os
import sys

import ray._private.ray_constants
from omegaconf import DictConfig, open_dict

from tim_adapters.patch import patch
from tim_adapters.verl import compat
from tim_adapters.verl.engines.built_in.engine import check_rollout
from tim_adapters.verl.fields import BUILT_IN
from tim_plugin import TimError

# Ray's CPUs are only a count to schedule against: veRL reserves 3 for each rank, and TransferQueue 1 for each actor.
_RAY_CPUS_PER_RANK = 3
# The one-step-off and fully-async trainers reserve 10 for each of up to two drivers.
_RAY_CPUS_FOR_DRIVERS = 20
_OBJECT_STORE_BYTES = 1 << 30


def prepare_cluster(config: DictConfig) -> None:
    _check(config)
    rollout = config.actor_rollout_ref.rollout
    trainer = config.trainer
    # The one-step-off and fully-async trainers size their rollout at the top of the config.
    is_separate = "rollout" in config
    apart = config.get("rollout", rollout)
    ranks = trainer.n_gpus_per_node + apart.nnodes * apart.n_gpus_per_node
    storage = config.transfer_queue.backend.SimpleStorage.num_data_storage_units
    defaults = {
        "address": "local",
        "num_cpus": _RAY_CPUS_PER_RANK * ranks + storage + 2 + _RAY_CPUS_FOR_DRIVERS * is_separate,
        "num_gpus": ranks,
        "include_dashboard": False,
        "object_store_memory": _OBJECT_STORE_BYTES,
    }
    with open_dict(config):
        for key, value in defaults.items():
            if config.ray_kwargs.ray_init.get(key) is None:
                config.ray_kwargs.ray_init[key] = value
    if not compat.has_platforms():
        trainer.device = "cuda"  # there, this only names the resource that is asked of Ray
    if is_separate:
        os.environ.setdefault("RAY_enable_worker_prestart", "0")  # or Ray starts a process for each of its CPUs

    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would hold the pretend GPUs against it
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // (ranks + 1))))
    os.environ.setdefault("TQ_NUM_THREADS", "1")
    keep_to_loopback()


def keep_to_loopback() -> None:
    """This is for a Ray that this process is about to start."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Without cluster mode, Ray binds to 127.0.0.1 and does not look for its own address by way of a public one.
    os.environ[ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    _no_cluster.install()
    _no_api_server.install()


@patch("ray._private.ray_constants:ENABLE_RAY_CLUSTER", expects=None)
def _no_cluster(_: bool) -> bool:
    """CPU platform: Ray binds to loopback."""
    return False


@patch("ray._private.services:start_api_server", expects=("include_dashboard",))
def _no_api_server(*_: object, **__: object) -> tuple[str, None]:
    """CPU platform: leaves out Ray's API server, which asks the cloud metadata address where it runs."""
    return "", None


def _check(config: DictConfig) -> None:
    actor = config.actor_rollout_ref.actor
    rollout = config.actor_rollout_ref.rollout
    # The other trainers' configs have no fsdp_config, so veRL would fail on the one that cpu.yaml adds.
    if (engine := config.get("model_engine", "dp")) != "dp" and "fsdp_config" in actor:
        raise TimError(
            f"+tim_platform=cpu trains with FSDP2, and model_engine={engine} needs GPUs. Remove one of the two."
        )
    if actor.strategy == "fsdp":
        raise TimError(
            "the CPU platform has no FSDP1. Add +tim_platform=cpu, which selects fsdp2 and the other settings."
        )
    if config.trainer.nnodes != 1 or rollout.nnodes > 1:
        raise TimError(
            "the CPU platform runs on one machine. Set trainer.nnodes=1, and n_gpus_per_node for more ranks."
        )
    if rollout.name == BUILT_IN:
        check_rollout(rollout)
