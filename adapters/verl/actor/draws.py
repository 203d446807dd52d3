"""What the engine recorded of each draw in a micro-batch, laid out as a backend lays out its tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu

from tim_adapters.verl.actor.features import Features
from tim_adapters.verl.actor.loader import HostRows, sent
from tim_adapters.verl.fields import CENTRE_FIELDS, SETS_FIELD, TOP_FIELD
from tim_plugin import TimConfig, TimError
from tim_plugin.corrections.registry import Options
from tim_plugin.corrections.score_centering import centre
from tim_plugin.data.placed_sets import PlacedSets
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.set_codec import decode_sets, decode_top
from tim_plugin.data.top_log_probs import TopLogProbs


class SamplingMetadata(NamedTuple):
    """Holds, for each position, the metadata of the token that comes next.

    `top_ids` and `top_log_probs` end in a dimension of k.
    """

    sets: PlacedSets | None = None
    top_ids: Tensor | None = None
    top_log_probs: Tensor | None = None


@dataclass(frozen=True)
class MetadataReader:
    """Says whether to replay `sets`, and whether to `centre` the score, under `tis` if given."""

    sets: bool = False
    centres: bool = False
    tis: Options | None = None
    vocabulary: int = 2**31
    features: Features = field(default_factory=Features)

    @classmethod
    def of(cls, tim: TimConfig, sets: bool, backend: Any, features: Features) -> "MetadataReader":
        vocabulary = getattr(backend.model_config.hf_config.get_text_config(), "vocab_size", cls.vocabulary)
        return cls(sets, tim.score_centering is not None, tim.corrections.get("tis"), vocabulary, features)

    def read(self, micro_batch: TensorDict, places: Tensor) -> SamplingMetadata:
        """`places` holds each position's next token, counted through all rows, or 0, which is never a sampled one."""
        metadata = SamplingMetadata()
        if self.sets:
            sets = SamplingSets.cat(self._sets(*row) for row in _rows(micro_batch, SETS_FIELD))
            metadata = SamplingMetadata(PlacedSets(sets, sent(sets.ids), sent(sets.sizes), places.flatten()))
        if self.centres and torch.is_grad_enabled():  # the recompute has no loss
            top = TopLogProbs.cat(_top(*row) for row in _rows(micro_batch, TOP_FIELD))[places.flatten().cpu()]
            metadata = SamplingMetadata(
                metadata.sets, *(column.unflatten(0, places.shape) for column in top.dense(places.device))
            )
        return metadata

    def _sets(self, text: str | None, ids: Tensor, is_padding: bool) -> SamplingSets:
        """Under a fallback, a row whose sets are unusable is scored over the whole vocabulary."""
        if not is_padding:
            try:
                sets = decode_sets(_require(text, SETS_FIELD))
                sets.members(ids, self.vocabulary)
                return sets
            except TimError as error:
                self.features.skip("sampling_replay", error)
        return SamplingSets.whole(len(ids))

    def centre(self, metadata: SamplingMetadata, trainer: Tensor) -> dict[str, Tensor]:
        """Returns three numbers for each position, for the loss, from the trainer's log-probs of `metadata.top_ids`."""
        assert metadata.top_log_probs is not None
        return dict(zip(CENTRE_FIELDS, centre(trainer, metadata.top_log_probs, self.tis), strict=True))


def needs_logits(batch: TensorDict) -> bool:
    """Returns whether veRL reads the logits themselves."""
    return any(
        tu.get_non_tensor_data(batch, key, False) for key in ("calculate_sum_pi_squared", "distillation_use_topk")
    )


def next_places(ids: Tensor) -> Tensor:
    """Returns one place for each token of the nested `ids`, before the layout."""
    return torch.arange(len(ids.values()), device=ids.device).roll(-1)


def _rows(micro_batch: TensorDict, name: str) -> Iterator[tuple[str | None, Tensor, bool]]:
    """Yields each row's text under `name`, its ids, and whether it only pads the batch, with another row's fields."""
    if name in micro_batch:
        texts = tu.get(micro_batch, name)
    elif "extra_fields" in micro_batch:
        texts = [(fields or {}).get(name) for fields in tu.get(micro_batch, "extra_fields")]
    else:
        texts = [None] * len(micro_batch)
    rows = HostRows.of(micro_batch)
    for text, ids, mask in zip(texts, rows.ids.unbind(), rows.masks.unbind(), strict=True):
        yield text, ids, not mask.any()


def _top(text: str | None, ids: Tensor, is_padding: bool) -> TopLogProbs:
    if is_padding:
        return TopLogProbs.none(len(ids))
    return decode_top(_require(text, TOP_FIELD))


def _require(text: str | None, name: str) -> str:
    if text is None:
        raise TimError(f"a row reached the actor with no {name}. Have the agent loop pass on its extra_fields")
    return text
