"""Exact mode in the trainer's driver: the self-test at start-up, and the recompute skipped batch by batch."""

import re
from typing import Any

import ray
import torch
from omegaconf import DictConfig, OmegaConf

from tim_adapters.verl import workers
from tim_adapters.verl.actor import alignment
from tim_plugin import TimConfig, TimError
from tim_plugin.engine.selftest import Evidence, check_trainer, plain_name
from tim_plugin.errors import warn
from tim_plugin.exact.model import check_supported
from tim_plugin.hf.structure import whole_models

_RANDOM = re.compile(r"(?<!classifier_)(?<!summary_first_)dropout|pdrop|jitter")


class ExactRun:
    """`settings` is the driver's own object: a batch that skips the recompute is one under `bypass`."""

    def __init__(self, config: DictConfig, settings: TimConfig) -> None:
        model = alignment.skeleton(config)
        check_supported(model)
        random = [key for key, value in model.config.to_dict().items() if _RANDOM.search(key) and value]
        if random:
            fix = " ".join(f"++actor_rollout_ref.model.override_config.{key}=0.0" for key in random)
            raise TimError(f"tim.exact does not work with dropout, which no rollout can reproduce. Add {fix}")
        self._config, self._settings = config, settings
        self._always_bypass = settings.bypass
        self._actors: list[Any] = []
        self._untested: list[Any] = []
        self._current = self._broken = False

    def attach(self, trainer: Any) -> None:
        managers = (getattr(trainer, name, None) for name in ("llm_server_manager", "standalone_server_manager"))
        self._untested = [server for manager in managers if manager for server in manager.server_handles]
        self._actors = trainer.actor_rollout_wg.workers
        workers.call_each(self._actors, _install, OmegaConf.to_container(self._config.tim, resolve=True))

    def self_test(self) -> None:
        """Once, when the servers have their first weights. Each tests itself, and every rank must reproduce each."""
        servers, self._untested = self._untested, []
        if not servers:
            return
        buffers = workers.call_each(self._actors[:1], _buffers)[0]
        results = ray.get([server.self_test.remote(buffers) for server in servers])
        first = results[0][0]
        for rank, (evidence, _) in enumerate(results[1:], 1):
            evidence.trace.require_within(first.trace, f"rollout servers {rank} and 0")
        workers.call_each(self._actors, _check, first)
        rollout = self._config.actor_rollout_ref.rollout
        graphs = "with" if all(graphs for _, graphs in results) else "without"
        print(
            f"  tim | rollout | exact: the built-in engine in {rollout.dtype}, {graphs} CUDA graphs\n"
            f"  tim | both    | exact: self-test passed; {len(first.trace.rows)} modules agree to the bit on "
            f"{len(servers)} rollout server(s) and {len(self._actors)} training worker(s)",
            flush=True,
        )

    def skips_recompute(self, current: bool) -> bool:
        """Decide for the next batch. `current`: the weights about to be trained sampled all of its tokens."""
        self._current = current
        self._settings.bypass = self._always_bypass or (current and not self._broken)
        return self._settings.bypass

    def end_step(self, metrics: dict[str, float], step: int) -> None:
        """Tokens from older weights differ by right. Any other difference is reported, however small."""
        metrics["tim/recompute_skipped"] = float(self._settings.bypass)
        if not metrics.get("tim/differing_token_ratio" if self._current else "tim/k3_on_policy"):
            return
        message = (
            f"Step {step}: exact mode is not exact. {metrics['tim/differing_token_ratio']:.3%} of the log-probs "
            f"checked differ between the rollout and the trainer, by up to {metrics['tim/abs_diff_max']:.3g}. "
            "Capture a batch with ++tim.capture.dir=FOLDER, and run `tim doctor` on it."
        )
        if self._settings.guard == "stop":
            raise TimError(message)
        warn(message if self._always_bypass else f"{message} The recompute is no longer skipped.")
        self._broken = True


def _install(process: Any, block: dict[str, Any]) -> None:
    if not hasattr(process, "tim_engines"):  # else an alignment switch has brought exact mode along
        alignment.install_trainer(process, block, None, False)


def _engine(process: Any) -> Any:
    return next(worker.actor.engine for worker in process.worker_dict.values() if getattr(worker, "actor", None))


def _buffers(process: Any) -> dict[str, torch.Tensor]:
    """The sync leaves out RoPE's frequencies, which veRL rounds if its `model_dtype` is a 16-bit one."""
    model = whole_models(_engine(process).module)[0]
    return {plain_name(name): values.cpu() for name, values in model.named_buffers()}


def _check(process: Any, evidence: Evidence) -> None:
    from verl.utils.device import get_device_id

    engine = _engine(process)
    with engine.eval_mode():
        check_trainer(engine.module, evidence, torch.device(get_device_id()))
        if hasattr(engine.module, "reshard"):  # FSDP2 keeps the root gathered for a backward pass that will not come
            engine.module.reshard()
