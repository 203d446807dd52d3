"""veRL's extension of vLLM's workers, with two more methods."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension
from vllm.distributed import get_tp_group

from tim_plugin.doctor.live import in_engine
from tim_plugin.guard.weights.fingerprints import of_engine


class WorkerExtension(vLLMColocateWorkerExtension):
    def tim_fingerprint(self) -> str:
        """As text, which vLLM's transport passes on unchanged."""
        return of_engine(self.model_runner.get_model(), _adapter(self.model_runner)).to_text()

    def tim_live(self, request: str) -> str:
        return in_engine.answer(self.model_runner.get_model(), request, get_tp_group().cpu_group)


def _adapter(runner: Any) -> Iterator[tuple[str, Tensor]]:
    manager = getattr(runner, "lora_manager", None)
    for adapter in manager._adapter_manager.list_adapters().values() if manager else ():
        for module, weights in adapter.loras.items():
            for factor, values in (("A", weights.lora_a), ("B", weights.lora_b)):
                # A fused projection has a list, with None for a part that has no adapter.
                for index, part in enumerate(values if isinstance(values, list) else [values]):
                    if part is not None:
                        yield f"{module}.lora_{factor}.{index}", part
