"""veRL's extension of vLLM's workers, with two more methods."""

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

prompt_scores.install()


class WorkerExtension(vLLMColocateWorkerExtension):
    """Errors are returned. vLLM would raise the first rank's, and leave the other replies for its next call."""

    def tim_fingerprint(self) -> tuple[bool, str]:
        """Whether it was taken, and the fingerprint or the error as text, which vLLM passes on unchanged."""
        try:
            return True, of_engine(self.model_runner.get_model(), _adapter(self.model_runner)).to_text()
        except Exception as error:
            return False, describe(error)

    def tim_live(self, request: str) -> str:
        runner = self.model_runner
        group = get_tp_group()
        place = in_engine.Place(group.first_rank, group.rank_in_group)
        blocks = nullcontext if prompt_scores.scores_in_blocks(runner) else None
        return in_engine.answer(runner.get_model(), request, place, blocks)


def _adapter(runner: Any) -> Iterator[tuple[str, Tensor]]:
    manager = getattr(runner, "lora_manager", None)
    for adapter in manager._adapter_manager.list_adapters().values() if manager else ():
        for module, weights in adapter.loras.items():
            for factor, values in (("A", weights.lora_a), ("B", weights.lora_b)):
                # A fused projection has a list, with None for a part that has no adapter.
                for index, part in enumerate(values if isinstance(values, list) else [values]):
                    if part is not None:
                        yield f"{module}.lora_{factor}.{index}", part
