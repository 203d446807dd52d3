"""veRL's extension of vLLM's workers, with one more method."""

import json
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension

from tim_plugin.guard.checksums import of_model


class WorkerExtension(vLLMColocateWorkerExtension):
    def tim_checksums(self, dtype: str) -> str:
        """As JSON, which vLLM's transport passes on unchanged."""
        return json.dumps(of_model(self.model_runner.get_model(), dtype, _adapter(self.model_runner)))


def _adapter(runner: Any) -> Iterator[tuple[str, Tensor]]:
    manager = getattr(runner, "lora_manager", None)
    for adapter in manager._adapter_manager.list_adapters().values() if manager else ():
        for module, weights in adapter.loras.items():
            for factor, values in (("A", weights.lora_a), ("B", weights.lora_b)):
                # A fused projection has a list, with None for a part that has no adapter.
                for index, part in enumerate(values if isinstance(values, list) else [values]):
                    if part is not None:
                        yield f"{module}.lora_{factor}.{index}", part
