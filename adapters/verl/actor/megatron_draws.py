"""Makes veRL's Megatron backend normalise over the engine's sets, and score its top tokens."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from tim_adapters.patch import Original, patch
from tim_adapters.verl.actor.draws import MetadataReader, next_places
from tim_adapters.verl.actor.features import Features
from tim_adapters.verl.actor.loader import HostRows, sent
from tim_adapters.verl.actor.megatron_scores import HeadInputs, token_scores
from tim_adapters.verl.compat import MEGATRON_BACKEND
from tim_plugin import TimError


def read_draws(backend: Any, reader: MetadataReader, features: Features) -> None:
    if backend.engine_config.use_fused_kernels:
        raise TimError(
            "sampling sets and score centering need the logits, which the fused kernel does not return. Set "
            "actor_rollout_ref.model.use_fused_kernels=False"
        )
    features.attach(_Draws(reader), on=backend)


@patch("verl.models.mcore:get_mcore_engine_forward_fn", expects=("hf_config",))
def _number_tokens(host_ids: Any, original: Original, hf_config: object) -> Original:
    """Sets or `score_centering`: has veRL pack, pad and split each token's number as it does the token."""
    forward = original(hf_config)

    def numbered(
        model: object, ids: Any, *args: object, logits_processor_args: dict[str, object], **rest: object
    ) -> object:
        # On the host, since on the device veRL's packing waits for each row.
        places = torch.nested.nested_tensor_from_jagged(next_places(host_ids), host_ids.offsets())
        return forward(model, ids, *args, logits_processor_args=logits_processor_args | {"places": places}, **rest)

    return numbered


class _Draws:
    def __init__(self, reader: MetadataReader) -> None:
        self._reader = reader

    @patch(f"{MEGATRON_BACKEND}.forward_step", expects=("batch_iter", "model"))
    def _step(self, original: Original, batch_iter: Iterator[TensorDict], *args: object, **kwargs: object) -> object:
        """Sets or `score_centering`: numbers the tokens for this backend alone."""
        batch = next(batch_iter)
        with _number_tokens.applied(HostRows.of(batch).ids):
            return original(iter([batch]), *args, **kwargs)

    @patch(f"{MEGATRON_BACKEND}._lm_head_logits_processor", expects=("logits", "label", "temperature", "batch"))
    def _score(
        self,
        original: Original,
        logits: Tensor | HeadInputs,
        label: Tensor,
        temperature: Tensor,
        places: Tensor,
        batch: TensorDict,
        **options: Any,
    ) -> dict[str, Tensor]:
        """Sets or `score_centering`: takes the log-probs from this rank's slice of the vocabulary."""
        metadata = self._reader.read(batch, sent(places))
        scores, others = token_scores(logits, label, temperature, options["calculate_entropy"], metadata)
        if metadata.top_ids is None:
            return scores
        return scores | self._reader.centre(metadata, others)
