"""Has SGLang's sampler report the trainer's own log-softmax. SGLang still truncates and draws."""

from typing import Any

from torch import Tensor

from tim_adapters.patch import Original, patch
from tim_plugin.serve.log_probs import log_softmax, within_nucleus


def install(keeps_sets: bool) -> None:
    """This runs in a scheduler that holds exact mode's model."""
    _sample.install_on_import(keeps_sets)


@patch(
    "sglang.srt.layers.sampler:Sampler.forward",
    expects=("logits_output", "sampling_info", "return_logprob", "top_logprobs_nums", "token_ids_logprobs"),
)
def _sample(
    keeps_sets: bool,
    original: Original,
    sampler: Any,
    logits_output: Any,
    sampling_info: Any,
    return_logprob: bool,
    top_logprobs_nums: list[int],
    token_ids_logprobs: list[list[int]],
    *args: object,
    **kwargs: object,
) -> Tensor:
    """`exact`: reports log-probs from the exact log-softmax, under `kept_set` over the tokens that were kept."""
    wanted = (top_logprobs_nums, token_ids_logprobs)
    if not return_logprob:
        return original(sampler, logits_output, sampling_info, False, *wanted, *args, **kwargs)
    logits = logits_output.next_token_logits / sampling_info.temperatures  # SGLang overwrites its own
    tokens = original(sampler, logits_output, sampling_info, False, *wanted, *args, **kwargs)
    if keeps_sets:
        logits = within_nucleus(logits, tokens, sampling_info.top_ks, sampling_info.top_ps)
    log_probs = log_softmax(logits)
    if hasattr(sampler, "output_logprob_processor"):  # from 0.5.19
        sampler.output_logprob_processor.compute_logprobs(log_probs, *wanted, tokens).write_output_to(logits_output)
    else:
        sampler._attach_logprobs_to_output(logits_output, log_probs, *wanted, sampling_info, tokens)
    return tokens
