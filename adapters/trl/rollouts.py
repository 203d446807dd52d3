"""TRL's generation batches as `Rollouts`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tim_plugin.data.calls import EngineCall
from tim_plugin.data.passthrough import audit
from tim_plugin.data.rollouts import Rollouts


def local_rows(batch: Mapping[str, Tensor], calls: Sequence[EngineCall]) -> list[dict[str, Any]]:
    """Returns this rank's rows, on the CPU, each checked against the engine calls that began with its prompt."""
    data = {name: values.cpu() for name, values in batch.items() if isinstance(values, Tensor) and values.dim()}
    mask = data["completion_mask"] * data.get("tool_mask", 1)
    rows = []
    for row, length in enumerate(data["completion_mask"].sum(-1).tolist()):
        prompt = data["prompt_ids"][row][data["prompt_mask"][row].bool()].tolist()
        ids = prompt + data["completion_ids"][row, :length].tolist()
        start = np.asarray(prompt)
        own = [call for call in calls if call.tokens.common_length(start) == len(prompt)] or calls
        if calls:
            checked = audit(ids, [0] * len(prompt) + mask[row, :length].tolist(), own)
        else:
            checked = None
        if checked:
            checked.sources.clear()  # they would travel to every rank
        rows.append(
            {
                "ids": mask.new_tensor(ids).long(),
                "prompt": len(prompt),
                "audit": checked,
                "mask": mask[row].clone(),
                "rollout": data["sampling_per_token_logps"][row].clone(),
                "old": data["old_per_token_logps"][row].clone(),
                "advantages": data["advantages"][row].expand(mask.shape[1]).clone(),
            }
        )
    return rows


def join(rows: Sequence[Mapping[str, Any]], version: int, bypass: bool) -> Rollouts:
    def padded(name: str) -> Tensor:
        return pad_sequence([row[name] for row in rows], batch_first=True)

    return Rollouts(
        ids=[f"{version + 1}_{index}" for index in range(len(rows))],
        token_ids=[row["ids"] for row in rows],
        prompt_lengths=[row["prompt"] for row in rows],
        mask=padded("mask"),
        rollout_log_probs=padded("rollout"),
        old_log_probs=None if bypass else padded("old"),
        advantages=padded("advantages"),
        audits=[row["audit"] for row in rows],
        trainer_version=version,
    )
