"""Makes the output layer of veRL's Megatron engine project in float32, and checks that it did."""

from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor
from verl.utils.megatron_utils import unwrap_model

from tim_adapters.verl.compat import require_method
from tim_plugin import TimError
from tim_plugin.align.head import fp32_linear
from tim_plugin.align.head_check import logits_are_float32


def use_fp32_head(engine: Any) -> None:
    if engine.engine_config.use_fused_kernels:
        raise TimError(
            "fp32_lm_head is on, but veRL's fused kernels skip Megatron's output layer. "
            "Set actor_rollout_ref.model.use_fused_kernels=False"
        )
    if engine.tf_config.defer_embedding_wgrad_compute:
        raise TimError(
            "fp32_lm_head computes the head's gradient at once, and cannot defer it. "
            "Remove defer_embedding_wgrad_compute from override_transformer_config"
        )
    for chunk in unwrap_model(engine.module):
        if chunk.post_process:
            layer = _output_layer(chunk)
            require_method(layer, "_forward_impl", "input", "weight")
            layer._forward_impl = _project
    _check_first_logits(engine)


def _output_layer(chunk: Any) -> Any:
    layer = getattr(getattr(chunk, "language_model", chunk), "output_layer", None)
    layer = getattr(layer, "to_wrap", layer)  # Megatron-Bridge's LoRA adds its update to this layer's output
    if not isinstance(layer, tensor_parallel.ColumnParallelLinear):
        raise TimError(
            f"the output layer of {type(chunk).__name__} is a {type(layer).__name__}; fp32_lm_head needs Megatron's "
            "ColumnParallelLinear. Switch fp32_lm_head off"
        )
    return layer


def _project(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    allreduce_dgrad: bool,
    sequence_parallel: bool,
    tp_group: Any,
    **_: Any,
) -> Tensor:
    """Megatron fuses these collectives into its matmul. The weight's gradient reaches `main_grad` through the
    data-parallel wrapper's hook, as it does for any layer without gradient accumulation fusion."""
    if sequence_parallel:
        input = tensor_parallel.gather_from_sequence_parallel_region(
            input, tensor_parallel_output_grad=True, group=tp_group
        )
    elif allreduce_dgrad:
        input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=tp_group)
    return fp32_linear(input, weight, bias)


def _check_first_logits(engine: Any) -> None:
    """Looks where the logits become log-probs, so that rounding anywhere after the projection shows too."""
    process = require_method(engine, "_lm_head_logits_processor", "logits")
    step = require_method(engine, "forward_step", "batch_iter", "model")
    confirmed = False

    def checked_process(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal confirmed
        confirmed = confirmed or logits_are_float32(logits)
        return process(logits, *args, **kwargs)

    def checked_step(batch_iter: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        output = step(batch_iter, model, *args, **kwargs)
        if not confirmed and unwrap_model(model).post_process:
            raise TimError(
                "fp32_lm_head is on, but Megatron's log-probs did not come from float32 logits: the model or another "
                "library skips the output layer, or rounds its result. Switch that or fp32_lm_head off"
            )
        return output

    engine._lm_head_logits_processor, engine.forward_step = checked_process, checked_step
