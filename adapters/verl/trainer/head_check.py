"""Confirms from afar that an engine's head is float32: a 16-bit one leaves its mark on the log-probs."""

import torch

from tim_adapters.verl import workers
from tim_adapters.verl.engines import requests
from tim_adapters.verl.engines.known import engine_named
from tim_adapters.verl.engines.protocol import Servers
from tim_adapters.verl.settings import Launch
from tim_plugin.align.head_check import log_probs_are_float32
from tim_plugin.hf.types import Tokenizer

# Enough log-probs that they cannot all lie on a 16-bit grid by chance.
_PROBE_TOKENS = 24


def heads_are_float32(launch: Launch, servers: Servers, tokenizer: Tokenizer) -> bool:
    """Scores a few tokens on each server. An engine may compile kernels for its first request."""
    engine = engine_named(launch.get("rollout.name"))
    prompt = tokenizer.encode(" ".join(map(str, range(_PROBE_TOKENS))))[:_PROBE_TOKENS]
    params = {"max_tokens": 1, "prompt_logprobs": 2}
    for output in requests.generate(servers, engine.abort, prompt, params, workers.START_SECONDS):
        top_two = torch.tensor(requests.prompt_log_probs(output, prompt), dtype=torch.float64)
        if not log_probs_are_float32(top_two, engine.folded_temperature(launch)):
            return False
    return True
