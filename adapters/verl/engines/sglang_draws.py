"""Has veRL's SGLang server ask for the kept sets and the top log-probs, and return them with its answer."""

from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Any

import torch

from tim_adapters.patch import Original, patch
from tim_adapters.verl.engines.draws import as_fields, sampling_of
from tim_plugin.engine.sampler import Sampling
from tim_plugin.remote.draws import Recording, SamplerOutput

# For the answer that this task is about to give.
_fields: ContextVar[dict[str, str] | None] = ContextVar("tim_fields", default=None)


def install(server: Any, recording: Recording) -> None:
    _ask.install(recording, server.model_config.hf_config.get_text_config().vocab_size, on=server.tokenizer_manager)
    _attach.install()


@patch("sglang.srt.managers.tokenizer_manager:TokenizerManager.generate_request", expects=("obj", "request"))
async def _ask(
    recording: Recording, vocabulary: int, original: Original, obj: Any, request: object = None
) -> AsyncIterator[object]:
    """`kept_set`, `score_centering`: asks SGLang for the set and the top log-probs of each draw."""
    sampling = None
    # veRL's own calls have no HTTP request. Those that score a prompt are no rollouts.
    if request is None and getattr(obj, "return_logprob", False) and obj.logprob_start_len != 0:
        sampling = sampling_of(obj.sampling_params)
        obj.top_logprobs_num = min(recording.width(sampling), vocabulary)
        if recording.native and sampling.truncates and sampling.top_k:
            obj.return_sampling_mask = True
    async for output in original(obj, request):
        if sampling and sampling.temperature and output["meta_info"].get("output_token_logprobs"):
            _fields.set(_read(output["meta_info"], recording, sampling))
        yield output


def _read(meta: dict[str, Any], recording: Recording, sampling: Sampling) -> dict[str, str]:
    """Also puts the sampled tokens' log-probs over their sets."""
    steps = meta["output_token_logprobs"]
    top = meta.get("output_top_logprobs") or [[]] * len(steps)
    ids = torch.tensor([[entry[1] for entry in step] for step in top], dtype=torch.long)
    values = torch.tensor([[entry[0] for entry in step] for step in top])
    draws = SamplerOutput(
        torch.tensor([step[1] for step in steps]), torch.tensor([step[0] for step in steps]), ids, values
    )
    if recording.derives_sets(sampling) and recording.exact and sampling.top_k > 1:  # SGLang takes 1 for greedy
        draws = draws.over_possible(is_exact=True)
    elif recording.derives_sets(sampling):
        draws = draws.over_nucleus(sampling)
    elif "output_token_sampling_mask" in meta:
        draws = draws.over_given(
            meta["output_token_sampling_mask"], torch.tensor(meta["output_token_sampling_logprobs"])
        )
    pairs = zip(draws.log_probs.tolist(), steps, strict=True)
    meta["output_token_logprobs"] = [(value, *step[1:]) for value, step in pairs]
    return as_fields(draws, recording, sampling)


@patch("verl.workers.rollout.sglang_rollout.async_sglang_server:TokenOutput", expects=())
def _attach(original: Original, **answer: Any) -> object:
    """`kept_set`, `score_centering`: adds them to veRL's answer."""
    if answer["token_ids"]:
        answer["extra_fields"] |= _fields.get() or {}
    return original(**answer)
