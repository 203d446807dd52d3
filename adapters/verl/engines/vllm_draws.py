"""Has veRL's vLLM server ask for the kept sets and the top log-probs, and return them with its answer."""

from contextvars import ContextVar
from typing import Any

import torch

from tim_adapters.patch import Original, patch
from tim_adapters.verl.engines.draws import as_fields, sampling_of
from tim_plugin import TimError
from tim_plugin.engine.sampler import Sampling
from tim_plugin.remote.draws import Recording, SamplerOutput

_SERVER = "verl.workers.rollout.vllm_rollout.vllm_async_server"
# Of the request that this task is serving, if it is recorded.
_sampling: ContextVar[Sampling | None] = ContextVar("tim_sampling", default=None)


def install(server: Any, recording: Recording) -> None:
    _ask.install(recording, server.model_config.hf_config.get_text_config().vocab_size)
    _read.install(recording)


@patch(f"{_SERVER}:SamplingParams", expects=())
def _ask(recording: Recording, vocabulary: int, original: Original, **params: Any) -> object:
    """`kept_set`, `score_centering`: asks vLLM for the top log-probs of each draw."""
    sampling = sampling_of(params)
    is_recorded = params.get("logprobs") is not None and sampling.temperature > 0
    _sampling.set(sampling if is_recorded else None)
    if is_recorded:
        params["logprobs"] = min(recording.width(sampling, keeps_ties=True), vocabulary)
        # Or each of those tokens would be decoded, and become an object.
        params |= {"flat_logprobs": True, "detokenize": bool(params.get("stop"))}
    if recording.native and not sampling.temperature:  # while it records sets, vLLM refuses these two as they are
        params |= {"temperature": 1.0, "top_k": 1}
    elif recording.native and not sampling.top_k:
        params["top_k"] = vocabulary
    return original(**params)


@patch(f"{_SERVER}:extract_prompt_logprobs", expects=("output", "result_dict"))
def _read(
    recording: Recording, original: Original, output: Any, result_dict: dict[str, object], **rest: object
) -> None:
    """`kept_set`, `score_centering`: adds vLLM's sets and top log-probs to veRL's answer."""
    from vllm.logprobs import Logprob

    original(output=output, result_dict=result_dict, **rest)
    completion = output.outputs[0]
    sampling = _sampling.get()
    if sampling is None or not (count := len(completion.token_ids)):
        return
    # The sampled token comes first at each position.
    ids = torch.tensor(completion.logprobs.token_ids).view(count, -1)
    values = torch.tensor(completion.logprobs.logprobs).view(count, -1)
    draws = SamplerOutput(ids[:, 0], values[:, 0], ids[:, 1:], values[:, 1:])
    if recording.derives_sets(sampling):
        draws = draws.over_possible(recording.exact)
    elif recording.native and sampling.truncates:
        if completion.sampling_mask is not None:
            draws = draws.over_given(completion.sampling_mask.token_ids, draws.log_probs)
        elif completion.finish_reason != "abort":
            raise TimError("vLLM returned no sampling sets, although return_sampling_mask is on")
    pairs = zip(completion.token_ids, draws.log_probs.tolist(), strict=True)
    completion.logprobs = [{token: Logprob(value)} for token, value in pairs]
    result_dict |= as_fields(draws, recording, sampling)
