"""Makes the output layer of veRL's Megatron backend project in float32, and checks that it did."""

from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module
from verl.utils.megatron_utils import unwrap_model

from tim_adapters.patch import Original, install_methods, patch
from tim_adapters.verl.compat import MEGATRON_BACKEND
from tim_plugin import TimError
from tim_plugin.align.head import fp32_linear
from tim_plugin.align.head_check import logits_are_float32


def use_fp32_head(backend: Any) -> None:
    if backend.engine_config.use_fused_kernels:
        raise TimError(
            "fp32_lm_head is on, but veRL's fused kernels skip Megatron's output layer. "
            "Set actor_rollout_ref.model.use_fused_kernels=False"
        )
    if backend.tf_config.defer_embedding_wgrad_compute:
        raise TimError(
            "fp32_lm_head computes the head's gradient at once, and cannot defer it. "
            "Remove defer_embedding_wgrad_compute from override_transformer_config"
        )
    for chunk in unwrap_model(backend.module):
        if chunk.post_process:
            _project.install(on=_output_layer(chunk))
    install_methods(_HeadCheck(), on=backend)


def _output_layer(chunk: Module) -> Module:
    layer = getattr(getattr(chunk, "language_model", chunk), "output_layer", None)
    layer = getattr(layer, "to_wrap", layer)  # Megatron-Bridge's LoRA adds its update to this layer's output
    if not isinstance(layer, tensor_parallel.ColumnParallelLinear):
        raise TimError(
            f"the output layer of {type(chunk).__name__} is a {type(layer).__name__}; fp32_lm_head needs Megatron's "
            "ColumnParallelLinear. Switch fp32_lm_head off"
        )
    return layer


@patch("megatron.core.tensor_parallel:ColumnParallelLinear._forward_impl", expects=("input", "weight"))
def _project(
    original: Original,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    allreduce_dgrad: bool,
    sequence_parallel: bool,
    tp_group: ProcessGroup,
    **_: object,
) -> Tensor:
    """`fp32_lm_head`: the output layer projects in float32.

    Megatron fuses these collectives into its matmul. The weight's gradient reaches `main_grad` through the
    data-parallel wrapper's hook, as it does for any layer without gradient accumulation fusion.
    """
    if sequence_parallel:
        input = tensor_parallel.gather_from_sequence_parallel_region(
            input, tensor_parallel_output_grad=True, group=tp_group
        )
    elif allreduce_dgrad:
        input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=tp_group)
    return fp32_linear(input, weight, bias)


class _HeadCheck:
    """Looks where the logits become log-probs, so that rounding anywhere after the projection shows too."""

    _confirmed = False

    @patch(f"{MEGATRON_BACKEND}._lm_head_logits_processor", expects=("logits",))
    def _look(self, original: Original, logits: Tensor, *args: object, **kwargs: object) -> object:
        """`fp32_lm_head`: notes whether the logits are float32."""
        self._confirmed = self._confirmed or logits_are_float32(logits)
        return original(logits, *args, **kwargs)

    @patch(f"{MEGATRON_BACKEND}.forward_step", expects=("batch_iter", "model"))
    def _step(self, original: Original, batch_iter: object, model: Module, *args: object, **kwargs: object) -> object:
        """`fp32_lm_head`: ends the run if they were not."""
        output = original(batch_iter, model, *args, **kwargs)
        if not self._confirmed and unwrap_model(model).post_process:
            raise TimError(
                "fp32_lm_head is on, but Megatron's log-probs did not come from float32 logits: the model or another "
                "library skips the output layer, or rounds its result. Switch that or fp32_lm_head off"
            )
        return output
