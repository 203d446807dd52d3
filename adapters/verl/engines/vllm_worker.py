"""veRL's extension of vLLM's workers, which lets the guard and the live diagnosis read each rank."""

import json
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension
from vllm.distributed import get_tp_group

from tim_adapters.vllm import prompt_scores
from tim_plugin.doctor.live import in_engine
from tim_plugin.errors import describe
from tim_plugin.guard.weights.fingerprints import of_engine
from tim_plugin.guard.weights.refresh import refresh_copies
from tim_plugin.guard.weights.start import accept_buffers, record_start
from tim_plugin.log import logger
from tim_plugin.serve import witness
from tim_plugin.serve.model import ServedModel

prompt_scores.install()


class WorkerExtension(vLLMColocateWorkerExtension):
    """Errors are returned. vLLM would raise the first rank's, and leave the other replies for its next call."""

    def monkey_patch_model(self, *args: object, **kwargs: object) -> None:
        """veRL calls this once the engine has captured its graphs, and before it first sleeps."""
        super().monkey_patch_model(*args, **kwargs)
        try:
            record_start(self.model_runner.get_model(), *_graphs(self))
        except Exception as error:
            logger.warning("The guard will not compare this engine with its state at start-up: %s", describe(error))

    def update_weights_from_ipc(self, *args: object, **kwargs: object) -> None:
        """Exact mode's model takes an adapter's factors as ordinary weights."""
        if isinstance(self.model_runner.get_model(), ServedModel):
            kwargs["peft_config"] = None
        super().update_weights_from_ipc(*args, **kwargs)

    def tim_witness(self, request: str) -> str:
        return witness.answer(self.model_runner.get_model(), request, accept_buffers)

    def tim_fingerprint(self, refreshed: str = "null") -> tuple[bool, str]:
        """Returns whether it was taken, and the fingerprint or the error as text, which vLLM passes on unchanged."""
        try:
            runner = self.model_runner
            if (joins := json.loads(refreshed)) is not None:
                refresh_copies(runner.get_model(), joins)
            return True, of_engine(runner.get_model(), _adapter(runner), runner.parallel_config.enable_eplb).to_text()
        except Exception as error:
            return False, describe(error)

    def tim_live(self, request: str) -> str:
        runner = self.model_runner
        group = get_tp_group()
        place = in_engine.RankInGroup(group.first_rank, group.rank_in_group)
        blocks = nullcontext if prompt_scores.scores_in_blocks(runner) else None
        return in_engine.answer(runner.get_model(), request, place, blocks)


def _graphs(worker: Any) -> tuple[bool, bool]:
    """Returns whether it replays graphs, and whether attention is inside them.

    On a CPU vLLM reports no mode of graphs.
    """
    if worker.vllm_config.model_config.enforce_eager:
        return False, False
    if worker.model_runner.device.type == "cpu":
        return True, True
    mode = worker.vllm_config.compilation_config.cudagraph_mode.name
    return mode != "NONE", "FULL" in mode


def _adapter(runner: Any) -> Iterator[tuple[str, Tensor]]:
    manager = getattr(runner, "lora_manager", None)
    for adapter in manager._adapter_manager.list_adapters().values() if manager else ():
        for module, weights in adapter.loras.items():
            for factor, values in (("A", weights.lora_a), ("B", weights.lora_b)):
                # A fused projection has a list, with None for a part that has no adapter.
                for index, part in enumerate(values if isinstance(values, list) else [values]):
                    if part is not None:
                        yield f"{module}.lora_{factor}.{index}", part
