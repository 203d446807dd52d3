"""Scores the prompts of the plugin's own requests a block of tokens at a time, and survives an error in that.

vLLM holds float32 log-probs for a whole chunk of a prompt, in memory that it has not set aside, and dies if they do
not fit. Other requests are scored as they always are.
"""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from tim_adapters.patch import Original, installed, patch
from tim_plugin.align.shadow import shadowed
from tim_plugin.doctor.live.sides import REQUEST_PREFIX, SCORED_BLOCK
from tim_plugin.errors import describe
from tim_plugin.log import logger

_V2 = "vllm.v1.worker.gpu.sample.prompt_logprob"


def install() -> None:
    # Optional, since a version may have only one of the two runners.
    _score_v1.install_on_import(optional=True)
    _score_v2.install_on_import(optional=True)


def scores_in_blocks(runner: object) -> bool:
    return (_score_v1 if hasattr(runner, "_get_prompt_logprobs_dict") else _score_v2) in installed()


@patch("vllm.v1.worker.gpu_model_runner:GPUModelRunner._get_prompt_logprobs_dict", expects=("hidden_states",))
def _score_v1(original: Original, runner: Any, *args: object, **kwargs: object) -> object:
    """The plugin's own requests to vLLM's V1 runner: scores a prompt in blocks, and an error fails only the request."""
    if not _are_ours(runner.num_prompt_logprobs):
        return original(runner, *args, **kwargs)
    project = runner.model.compute_logits
    normalise = runner.sampler.compute_logprobs
    gather = runner.sampler.gather_logprobs

    def score(hidden: Tensor, count: int, targets: Tensor) -> tuple[Tensor | None, ...]:
        return _in_blocks(lambda block: gather(normalise(project(hidden[block])), count, targets[block]), len(hidden))

    try:
        with ExitStack() as stack:
            # The hidden states pass through the first two steps, and all three are taken for each block in the last.
            stack.enter_context(shadowed(runner.model, "compute_logits", lambda hidden: hidden))
            stack.enter_context(shadowed(runner.sampler, "compute_logprobs", lambda hidden: hidden))
            stack.enter_context(shadowed(runner.sampler, "gather_logprobs", score))
            return original(runner, *args, **kwargs)
    except Exception as error:
        runner.num_prompt_logprobs.clear()
        return _no_scores(error)


@patch(f"{_V2}:PromptLogprobsWorker.compute_prompt_logprobs", expects=("logits_fn", "hidden_states"))
def _score_v2(original: Original, worker: Any, *args: object, **kwargs: object) -> object:
    """The plugin's own requests to vLLM's V2 runner: an error in scoring a prompt fails only the request."""
    if not _are_ours(worker.in_progress_prompt_logprobs):
        return original(worker, *args, **kwargs)
    try:
        with _smaller_blocks.applied():
            return original(worker, *args, **kwargs)
    except Exception as error:
        return _no_scores(error)


@patch(f"{_V2}:compute_prompt_logprobs_with_chunking", expects=("prompt_token_ids", "prompt_hidden_states"))
def _smaller_blocks(original: Original, targets: Tensor, hidden: Tensor, *args: object, **kwargs: object) -> object:
    """The plugin's own requests to vLLM's V2 runner: scores a prompt in smaller blocks than vLLM's."""
    return _in_blocks(lambda block: original(targets[block], hidden[block], *args, **kwargs), len(targets))


def _are_ours(requests: Collection[str]) -> bool:
    return bool(requests) and all(request.startswith(REQUEST_PREFIX) for request in requests)


def _in_blocks(score: Callable[[slice], tuple[Any, ...]], tokens: int) -> tuple[Tensor | None, ...]:
    """A rank goes on after a block that fails, since the others wait for it in the next block's gather."""
    blocks = []
    problem = None
    for start in range(0, tokens, SCORED_BLOCK):
        try:
            blocks.append(score(slice(start, start + SCORED_BLOCK)))
        except Exception as error:
            problem = describe(error)
    if problem:
        raise RuntimeError(problem)
    return tuple(None if parts[0] is None else torch.cat(parts) for parts in zip(*blocks, strict=True))


def _no_scores(error: Exception) -> dict[str, object]:
    logger.warning("vLLM could not score a prompt for the plugin: %s.", describe(error))
    return {}
