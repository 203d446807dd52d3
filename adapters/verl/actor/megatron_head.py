"""Makes the output layer of veRL's Megatron backend project in float32, and checks that it did.

Where nothing else reads the logits they never exist whole: the layer hands on its inputs, and the head runs a block at
a time once veRL has laid out the tokens.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from tensordict import TensorDict
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module
from verl.utils.device import get_device_id
from verl.utils.megatron.tensor_parallel import vocab_parallel_log_probs_from_logits
from verl.utils.megatron_utils import unwrap_model

from tim_adapters.patch import Original, patch
from tim_adapters.verl.actor.draws import SamplingMetadata, needs_logits
from tim_adapters.verl.actor.features import Features
from tim_adapters.verl.actor.megatron_scores import HeadInputs, token_scores
from tim_adapters.verl.compat import MEGATRON_BACKEND
from tim_plugin import TimError
from tim_plugin.align.head import fp32_linear
from tim_plugin.align.head_check import logits_are_float32
from tim_plugin.align.products import require_tensor_cores

_HEAD = "fp32_lm_head"
# What the output layer returns in place of logits. Rounding to 16 bits changes it.
_STAND_IN = 1 + 2**-20
# Their logits take 40 MB with a vocabulary of 150,000.
_CHECKED_TOKENS = 64
# Two float32 heads that add in different orders give log-probs about this far apart.
_SUMMING_ERROR = 1e-5


def use_fp32_head(backend: Any, features: Features, undo: ExitStack) -> None:
    if backend.engine_config.use_fused_kernels:
        undo.callback(_check_fused_kernel.uninstall)
        _check_fused_kernel.install(_FusedKernel(features))
        return
    config = backend.tf_config
    require_tensor_cores(torch.empty(0, dtype=config.params_dtype, device=get_device_id()))
    chunks = [chunk for chunk in unwrap_model(backend.module) if chunk.post_process]
    shards_weights = getattr(backend.engine_config, "use_megatron_fsdp", False)  # and frees them after each layer
    head = _Head(features, not config.mtp_num_layers, not shards_weights and all(map(_ends_with_its_head, chunks)))
    for layer in map(_output_layer, chunks):
        undo.callback(_project.uninstall, on=layer)
        _project.install(head, on=layer)
    features.attach(head, backend, undo)


def _ends_with_its_head(chunk: Any) -> bool:
    """Returns whether the model returns its output layer's product as it is. All ranks of a stage answer alike."""
    code = (type(chunk).forward, getattr(type(chunk), "_postprocess", type(chunk).forward))
    is_stock = all(function.__module__.startswith("megatron.core.models.") for function in code)
    is_plain = type(getattr(chunk, "output_layer", None)) is tensor_parallel.ColumnParallelLinear
    return is_stock and is_plain and not (chunk.config.mtp_num_layers or getattr(chunk.config, "use_mup", False))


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
    head: "_Head",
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
    if head.defers:
        head.inputs = HeadInputs(input.transpose(0, 1), weight, bias)
        return input.new_full((1, 1, 1), _STAND_IN, dtype=torch.float32)
    if head.rows_first and input.dim() == 3:
        return fp32_linear(input.transpose(0, 1), weight, bias).transpose(0, 1)
    return fp32_linear(input, weight, bias)


class _Unviewed(torch.autograd.Function):
    """The same memory, which autograd no longer takes for a view."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Head:
    """Looks where the logits become log-probs, so that rounding anywhere after the projection shows too.

    With `rows_first`, whole logits lie as the model returns them, which would else copy them. Multi-token prediction
    needs them by position.
    """

    def __init__(self, features: Features, rows_first: bool, runs_in_blocks: bool) -> None:
        self.rows_first = rows_first
        self.defers = False
        self.inputs: HeadInputs | None = None
        self._features = features
        self._runs_in_blocks = runs_in_blocks
        self._confirmed = False

    @patch(f"{MEGATRON_BACKEND}.prepare_model_inputs", expects=("batch",))
    def _choose(self, original: Original, batch: TensorDict) -> object:
        """`fp32_lm_head`: has the head run in blocks, unless veRL is going to read this batch's logits."""
        self.defers = self._runs_in_blocks and not needs_logits(batch)
        return original(batch)

    @patch(f"{MEGATRON_BACKEND}._lm_head_logits_processor", expects=("logits", "label", "temperature"))
    def _look(self, original: Original, logits: Tensor, label: Tensor, temperature: Tensor, **options: Any) -> object:
        """`fp32_lm_head`: runs the head in blocks, or notes whether the logits are float32."""
        if self.inputs is None:
            self._confirmed = self._confirmed or logits_are_float32(logits)
            # Ours are a view, where stock's are a widened copy, and veRL divides them in place. On a view, that costs
            # two more copies in the backward pass, and loses the hook from which Megatron-FSDP starts it.
            return original(_Unviewed.apply(logits), label=label, temperature=temperature, **options)
        self._confirmed = self._confirmed or logits.flatten().tolist() == [_STAND_IN]
        if "places" in options:  # for the sampling sets, whose patch lies inside this one
            return original(self.inputs, label=label, temperature=temperature, **options)
        return token_scores(self.inputs, label, temperature, options["calculate_entropy"], SamplingMetadata())[0]

    @patch(f"{MEGATRON_BACKEND}.forward_step", expects=("batch_iter", "model"))
    def _step(self, original: Original, batch_iter: object, model: Module, *args: object, **kwargs: object) -> object:
        """`fp32_lm_head`: fails if they were not."""
        try:
            output = original(batch_iter, model, *args, **kwargs)
        finally:
            self.defers = False
            self.inputs = None
        if not self._confirmed and unwrap_model(model).post_process:
            message = (
                "fp32_lm_head is on, but Megatron's log-probs did not come from float32 logits: the model or another "
                "library skips the output layer, or changes its result. Switch that or fp32_lm_head off"
            )
            self._features.fail(_HEAD, TimError(message))
        return output


@dataclass
class _FusedKernel:
    features: Features
    is_checked: bool = False


@patch("verl.models.mcore.model_forward_fused:linear_cross_entropy", expects=())
def _check_fused_kernel(
    kernel: _FusedKernel, original: Original, hidden: Tensor, weight: Tensor, labels: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    """`fp32_lm_head`: checks once that veRL's fused kernel keeps its logits in float32."""
    log_probs, entropy = original(hidden, weight, labels, *options)
    if not kernel.is_checked:
        kernel.is_checked = True
        temperature = options[0]
        with torch.no_grad():
            logits = fp32_linear(hidden.flatten(0, -2)[:_CHECKED_TOKENS], weight)
            wide, rounded = (
                vocab_parallel_log_probs_from_logits(values / temperature, labels.flatten()[:_CHECKED_TOKENS])
                for values in (logits, logits.to(weight.dtype).float())
            )
            found = log_probs.flatten()[:_CHECKED_TOKENS]
        if (found - wide).abs().mean() > (rounded - wide).abs().mean() / 2 + _SUMMING_ERROR:
            message = (
                "fp32_lm_head is on, but the fused kernel's log-probs are not those of float32 logits. "
                "Set actor_rollout_ref.model.use_fused_kernels=False"
            )
            kernel.features.fail(_HEAD, TimError(message))
    return log_probs, entropy
