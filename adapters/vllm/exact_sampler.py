"""Has vLLM's samplers report the trainer's own log-softmax. vLLM still truncates and draws."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tim_adapters.patch import Original, patch
from tim_plugin.align.shadow import shadowed
from tim_plugin.serve.log_probs import divide_, log_softmax, token_log_probs

_V1 = "vllm.v1.sample.sampler:Sampler"


def install() -> None:
    """This runs in a worker that holds exact mode's model, for whichever of vLLM's model runners it imports."""
    for change in (_raw, _processed, _on_gpu, _on_cpu, _temperature):
        change.install_on_import()


@patch(f"{_V1}.compute_logprobs", expects=None)
def _raw(_: object) -> object:
    """`exact`: the V1 runner's log-probs from before truncation."""
    return staticmethod(log_softmax)


@patch(f"{_V1}.sample", expects=("logits", "sampling_metadata"))
def _processed(
    original: Original, sampler: Any, logits: Tensor, sampling_metadata: Any, *args: object, **kwargs: object
) -> tuple[Tensor, Tensor | None]:
    """`exact`: the V1 runner's log-probs from after truncation."""
    drawing = sampler.topk_topp_sampler
    if sampling_metadata.all_greedy or drawing.logprobs_mode != "processed_logprobs":
        return original(sampler, logits, sampling_metadata, *args, **kwargs)
    with shadowed(drawing, "logprobs_mode", "processed_logits"):
        tokens, kept = original(sampler, logits, sampling_metadata, *args, **kwargs)
    return tokens, log_softmax(kept)


@patch("vllm.v1.worker.gpu.sample.logprob:compute_token_logprobs", expects=None)
def _on_gpu(_: object) -> Callable[[Tensor, Tensor], Tensor]:
    """`exact`: the V2 runner's log-probs."""
    return token_log_probs


@patch("vllm.v1.worker.cpu.logprob:compute_token_logprobs", expects=None)
def _on_cpu(_: object) -> Callable[[Tensor, Tensor], Tensor]:
    """`exact`: the same on a CPU."""
    return token_log_probs


@patch("vllm.v1.worker.gpu.sample.states:apply_temperature", expects=None)
def _temperature(_: object) -> Callable[[Tensor, Tensor, Tensor], None]:
    """`exact`: the V2 runner divides by the temperature as the trainer does."""
    return lambda logits, requests, temperatures: divide_(logits, temperatures[requests.long()])
