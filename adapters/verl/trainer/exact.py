"""Exact mode in the trainer's driver: the self-test at start-up, and the recompute skipped batch by batch."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tim_adapters.verl import compat, workers
from tim_adapters.verl.engines.exact import adapter_of, logit_mask
from tim_adapters.verl.engines.known import engine_named
from tim_adapters.verl.engines.protocol import Servers
from tim_adapters.verl.fields import BUILT_IN
from tim_adapters.verl.settings import ROOT, Launch, line
from tim_plugin import TimError
from tim_plugin.engine.selftest import TracedRollout, check_trainer, self_test_prompts
from tim_plugin.exact.model import check_supported
from tim_plugin.hf.dropout import dropout_settings
from tim_plugin.hf.structure import whole_models
from tim_plugin.log import logger
from tim_plugin.serve.adapter import adapted_layers
from tim_plugin.serve.traces import plain_name

_SERVERS_AT_ONCE = 32


class ExactRun:
    def __init__(self, launch: Launch) -> None:
        model = compat.model_skeleton(launch.config)
        check_supported(model)
        if random := dropout_settings(model.config):
            fix = " ".join(f"++{ROOT}.model.override_config.{key}=0.0" for key in random)
            raise TimError(f"tim.exact does not work with dropout, which no rollout can reproduce. Add {fix}")
        self._launch = launch
        self._tim = launch.tim
        self._engine = engine_named(launch.get("rollout.name"))
        if launch.get("rollout.name") != BUILT_IN and (adapter := adapter_of(launch)):
            adapted_layers(model, adapter)  # which refuses here what an engine would refuse minutes later
        self._vocabulary = model.get_input_embeddings().num_embeddings
        self._current = self._broken = self._skips = False

    def self_test(self, servers: Servers, actors: Servers) -> None:
        """Every training rank must reproduce what each server samples."""
        launch = self._launch
        buffers = workers.call_each(actors[:1], _buffers)[0]
        context = launch.get("rollout.max_model_len")
        prompts = self_test_prompts(self._vocabulary, context and context - 1)
        with ThreadPoolExecutor(_SERVERS_AT_ONCE) as pool:
            results = list(pool.map(lambda server: self._engine.self_test(server, launch, prompts, buffers), servers))
        evidence = [evidence for evidence, _ in results]
        workers.call_each(actors, _check, evidence, launch.get("rollout.name"))
        modules = min(len(of_server.trace.rows) for of_server in evidence)
        where = f"{len(servers)} rollout server(s) and {len(actors)} training worker(s)"
        engines = " and ".join(dict.fromkeys(engine for _, engine in results))
        logger.info(line("rollout", f"exact: {launch.get('rollout.dtype')} in {engines}"))
        logger.info(line("both", f"exact: self-test passed; {modules} modules agree to the bit on {where}"))

    def skips_recompute(self, current: bool) -> bool:
        """Decide for the next batch. `current`: the weights about to be trained sampled all of its tokens."""
        self._current = current
        self._skips = self._tim.bypass or (current and not self._broken)
        return self._skips

    def end_step(self, metrics: dict[str, float], step: int) -> None:
        """Tokens from older weights differ by right. Any other difference is reported, however small."""
        metrics["tim/recompute_skipped"] = float(self._skips)
        if not metrics.get("tim/differing_token_ratio" if self._current else "tim/k3_on_policy"):
            return
        message = (
            f"Step {step}: exact mode is not exact. {metrics['tim/differing_token_ratio']:.3%} of the log-probs "
            f"checked differ between the rollout and the trainer, by up to {metrics['tim/abs_diff_max']:.3g}. "
            "Capture a batch with ++tim.capture.dir=FOLDER, and run `tim doctor` on it."
        )
        if self._tim.guard == "stop":
            raise TimError(message)
        logger.warning(message if self._tim.bypass else f"{message} The recompute is no longer skipped.")
        self._broken = True


def _buffers(process: object) -> dict[str, torch.Tensor]:
    """The sync leaves out RoPE's frequencies, which veRL rounds if its `model_dtype` is a 16-bit one."""
    model = whole_models(compat.backends(process, "actor")[0].module)[0]
    return {plain_name(name): values.cpu() for name, values in model.named_buffers()}


def _check(process: object, servers: list[TracedRollout], engine: str) -> None:
    from verl.utils.device import get_device_id

    backend = compat.backends(process, "actor")[0]
    mask = logit_mask(engine, backend.model_config)
    with backend.eval_mode():
        for evidence in servers:
            check_trainer(backend.module, evidence, torch.device(get_device_id()), mask)
        if hasattr(backend.module, "reshard"):  # FSDP2 keeps the root gathered for a backward pass that will not come
            backend.module.reshard()
