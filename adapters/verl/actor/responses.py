"""A micro-batch's responses as padded rows. veRL's own helpers wait for the device several times for each row."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor


class Responses:
    """Pads with 0 on the right. It waits for the device once, to learn the width of nested rows."""

    def __init__(self, data: TensorDict) -> None:
        self._data = data
        prompts = data["prompts"]
        if prompts.is_nested:
            prompt_lengths = prompts.offsets().diff()
            lengths = data["responses"].offsets().diff()
        else:
            prompt_lengths = data["attention_mask"][:, : prompts.shape[1]].sum(1)
            lengths = data["attention_mask"][:, prompts.shape[1] :].sum(1)
        mask = data["response_mask"]
        width = int(lengths.max()) if mask.is_nested else mask.shape[1]
        self._columns = torch.arange(width, device=lengths.device)
        self._lengths = lengths
        # A response's first token is scored at its prompt's last.
        self._starts = (prompt_lengths + lengths).cumsum(0) - lengths - 1

    def field(self, name: str) -> Tensor:
        """Returns one that has a value for each token of the responses."""
        rows: Any = self._data[name]
        if not rows.is_nested:
            return rows
        return self._padded(rows.values(), rows.offsets()[:-1], rows.offsets().diff())

    def scores(self, outputs: Any) -> Tensor:
        """Takes them from the model's outputs, which have a value for each token of the whole sequences."""
        return self._padded(outputs.values() if outputs.is_nested else outputs, self._starts, self._lengths)

    def _padded(self, values: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
        is_token = self._columns < lengths[:, None]
        places = (starts[:, None] + self._columns).where(is_token, 0)
        return values.index_select(0, places.flatten()).view(places.shape).masked_fill(~is_token, 0)
