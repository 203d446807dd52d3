"""The tokens that top-k and top-p kept, worked out from the top log-probs of an HTTP server. No I/O happens here."""

from enum import Enum, auto

import torch

from tim_plugin.data.batch import FLOOR
from tim_plugin.data.sampling_sets import truncate
from tim_plugin.engine.sampler import Sampling
from tim_plugin.remote.draws import SamplerOutput
from tim_plugin.remote.protocol import Answer, KeptSets

# Under this, only the likeliest token and its ties are possible. Log-probs from after top-k show that.
PROBE = Sampling(top_k=1)


class LogProbMode(Enum):
    """Says at which stage of its sampler a server takes the log-probs that it reports."""

    RAW = auto()  # vLLM's default: before the temperature
    TEMPERED = auto()  # SGLang: after the temperature, and before top-k and top-p
    PROCESSED = auto()  # vLLM under --logprobs-mode processed_logprobs


def vllm_mode(probe: Answer) -> LogProbMode:
    """Infers it from the top log-probs of a token that was sampled under `PROBE`."""
    is_truncated = any(log_prob <= FLOOR for step in probe.top for log_prob, _ in step)
    return LogProbMode.PROCESSED if is_truncated else LogProbMode.RAW


def derive_sets(answer: Answer, sampling: Sampling, mode: LogProbMode) -> KeptSets | None:
    """Returns None unless the answer has at least top-k log-probs for each token."""
    width = min(map(len, answer.top), default=0)
    if len(answer.top) != len(answer.token_ids) or not 0 < sampling.top_k <= width:
        return None
    tokens = torch.tensor(answer.token_ids)
    log_probs = torch.tensor(answer.log_probs, dtype=torch.float64)
    ids = torch.tensor([[token for _, token in step[:width]] for step in answer.top])
    values = torch.tensor([[value for value, _ in step[:width]] for step in answer.top], dtype=torch.float64)
    if mode is LogProbMode.RAW:
        best = values[:, :1]
        log_probs = (log_probs - best[:, 0]) / sampling.temperature
        values = truncate((values - best) / sampling.temperature, sampling.top_p, sampling.top_k)
    draws = SamplerOutput(tokens, log_probs, ids, values)
    if mode is LogProbMode.TEMPERED:
        draws = draws.over_nucleus(sampling)
    else:
        draws = draws.over_possible()
    assert draws.sets is not None
    return KeptSets(draws.sets, answer.log_probs if mode is LogProbMode.PROCESSED else draws.log_probs.tolist())
