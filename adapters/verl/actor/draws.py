"""What the engine recorded of each draw in a micro-batch, laid out as a backend lays out its tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu

from tim_adapters.verl.fields import CENTRE_FIELDS, SETS_FIELD, TOP_FIELD
from tim_plugin import TimConfig
from tim_plugin.corrections.registry import Options
from tim_plugin.corrections.score_centering import centre
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.set_codec import decode_sets, decode_top
from tim_plugin.data.top_log_probs import TopLogProbs

Column = TypeVar("Column", SamplingSets, TopLogProbs)


class Laid(NamedTuple):
    """For each position, of the token that comes next. `top_ids` and `top_log_probs` end in a dimension of k."""

    sets: SamplingSets | None = None
    top_ids: Tensor | None = None
    top_log_probs: Tensor | None = None


@dataclass(frozen=True)
class Reader:
    """Whether to replay `sets`, and whether to `centre` the score, under `tis` if given."""

    sets: bool = False
    centres: bool = False
    tis: Options | None = None

    @classmethod
    def of(cls, tim: TimConfig, sets: bool) -> "Reader":
        return cls(sets, tim.score_centering is not None, tim.corrections.get("tis"))

    def read(self, micro_batch: TensorDict, places: Tensor) -> Laid:
        """`places` holds each position's next token, counted through all rows, or 0, which is never a sampled one."""
        laid, flat = Laid(), places.flatten().cpu()
        if self.sets:
            laid = Laid(SamplingSets.cat(_rows(micro_batch, SETS_FIELD, decode_sets, SamplingSets.whole))[flat])
        if self.centres and torch.is_grad_enabled():  # the recompute has no loss
            top = TopLogProbs.cat(_rows(micro_batch, TOP_FIELD, decode_top, TopLogProbs.none))[flat]
            laid = Laid(laid.sets, *(column.unflatten(0, places.shape) for column in top.dense(places.device)))
        return laid

    def centre(self, laid: Laid, trainer: Tensor) -> dict[str, Tensor]:
        """From the trainer's log-probs of `laid.top_ids`: three numbers for each position, for the loss."""
        assert laid.top_log_probs is not None
        return dict(zip(CENTRE_FIELDS, centre(trainer, laid.top_log_probs, self.tis), strict=True))


def next_places(ids: Tensor) -> Tensor:
    """Before the layout: one for each token of the nested `ids`."""
    return torch.arange(len(ids.values()), device=ids.device).roll(-1)


def _rows(
    micro_batch: TensorDict, field: str, decode: Callable[[str], Column], empty: Callable[[int], Column]
) -> list[Column]:
    if field in micro_batch:
        texts = tu.get(micro_batch, field)
    else:
        texts = [fields[field] for fields in tu.get(micro_batch, "extra_fields")]
    rows = zip(texts, micro_batch["loss_mask"].unbind(), micro_batch["input_ids"].unbind(), strict=True)
    return [
        decode(text) if mask.any() else empty(len(ids)) for text, mask, ids in rows
    ]  # padding copies a row's fields
