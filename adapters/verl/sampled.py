"""Reads the rows that the agent loops have left in a batch, in the driver or in a training rank."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from tim_adapters.verl.fields import TRACE_FIELD
from tim_plugin.data.image_check import RowImages, checksum
from tim_plugin.data.passthrough import Audit
from tim_plugin.data.rollouts import Rollouts

# loss_mask is the response mask from before any rejection by veRL.
SAMPLED_COLUMNS = ("loss_mask", "rollout_log_probs")
SAMPLED_FIELDS = ("input_ids", "extra_fields", *SAMPLED_COLUMNS)
COLUMNS = (*SAMPLED_COLUMNS, "old_log_probs")


class Sampled(NamedTuple):
    """Rows of veRL's queue: each one's index there, its token ids and their audit, and the nested `columns`."""

    indexes: list[int]
    ids: list[Tensor]
    audits: list[Audit | None]
    columns: dict[str, Tensor]

    @classmethod
    def of(cls, indexes: Sequence[int], data: TensorDict) -> "Sampled":
        ids = rows_of(data["input_ids"])
        traces = [fields.get(TRACE_FIELD) for fields in data["extra_fields"]]
        audits = [read_trace(trace, row) for trace, row in zip(traces, ids, strict=True)]
        columns = {name: data[name] for name in SAMPLED_COLUMNS if name in data}
        return cls(list(indexes), ids, audits, columns)

    def rollouts(self, names: Sequence[str], version: int) -> Rollouts:
        """The rows have no advantages and no routes. `version` is that of the trainer's weights."""
        mask = rows_of(self.columns["loss_mask"])
        old = self.columns.get("old_log_probs")
        return Rollouts(
            ids=names,
            token_ids=self.ids,
            prompt_lengths=[len(ids) - len(response) for ids, response in zip(self.ids, mask, strict=True)],
            mask=mask,
            rollout_log_probs=rows_of(self.columns["rollout_log_probs"]),
            old_log_probs=None if old is None else rows_of(old),
            advantages=(),
            audits=self.audits,
            trainer_version=version,
        )


def column_checksums(columns: Mapping[str, Any]) -> Tensor:
    """Returns the sum of each column's bits, modulo 2³². Those of a batch's shards add up to the batch's."""
    sums = []
    for name in COLUMNS:
        values = columns[name].values()
        bits = values.float().view(torch.int32) if values.is_floating_point() else values
        sums.append(bits.sum(dtype=torch.promote_types(bits.dtype, torch.int32)).int())
    return torch.stack(sums)


def read_trace(trace: str | None, token_ids: list[int] | Tensor) -> Audit | None:
    """Returns the audit of the ids that reached the trainer."""
    if not trace:
        return None
    fields = json.loads(trace)
    if fields.pop("checksum") != checksum(token_ids) and fields["problem"] is None:
        fields["problem"] = "whose ids changed between the agent loop and the trainer"
    fields["versions"] = [tuple(part) for part in fields["versions"]]
    if "images" in fields:
        fields["images"] = RowImages.from_json(fields["images"])
    return Audit(**fields)


def rows_of(nested: Any) -> list[Tensor]:
    return nested.values().split(nested.offsets().diff().tolist())
