"""Log-probs and entropy on Megatron, where each tensor-parallel rank has a slice of the vocabulary."""

from typing import NamedTuple

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from tim_adapters.verl.actor.draws import SamplingMetadata
from tim_plugin.align.head_log_probs import VocabularyShard, head_log_probs
from tim_plugin.align.logit_blocks import shard_scores
from tim_plugin.data.placed_sets import by_position


class HeadInputs(NamedTuple):
    """What the output layer would multiply. The hidden states are [rows, tokens, width], as veRL's labels are."""

    hidden_states: Tensor
    weight: Tensor
    bias: Tensor | None


def token_scores(
    source: Tensor | HeadInputs, label: Tensor, temperature: Tensor, with_entropy: bool, metadata: SamplingMetadata
) -> tuple[dict[str, Tensor], Tensor]:
    """Returns veRL's outputs and the log-probs of `metadata.top_ids`, from logits or the head's inputs."""
    group = parallel_state.get_tensor_model_parallel_group()
    temperature = temperature.where(temperature > 0, 1.0)  # padding has 0
    if metadata.top_ids is None:
        others = label.new_empty((*label.shape, 0))
    else:
        others = metadata.top_ids
    entropy: Tensor | None
    if isinstance(source, HeadInputs):
        if group.size() > 1:
            shard = VocabularyShard(group.rank(), group.size(), _gather)
        else:
            shard = None
        log_probs, entropy = head_log_probs(
            source.hidden_states,
            source.weight,
            label,
            temperature,
            bias=source.bias,
            sets=metadata.sets,
            others=others,
            entropy=with_entropy,
            shard=shard,
        )
    else:
        tokens = torch.cat([label[..., None], others], -1)
        add_up = tensor_parallel.reduce_from_tensor_model_parallel_region
        log_probs, entropy = shard_scores(
            source, tokens, temperature, by_position(metadata.sets), group.rank(), group.size(), add_up, with_entropy
        )
    scores = {"log_probs": log_probs[..., 0].contiguous()}
    if with_entropy and entropy is not None:
        scores["entropy"] = entropy
    return scores, log_probs[..., 1:]


def _gather(own: Tensor) -> Tensor:
    return tensor_parallel.gather_from_tensor_model_parallel_region(own.unsqueeze(-1))
