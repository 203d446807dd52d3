"""A forward pass's inputs for rows that hold images."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tim_plugin.data.images import from_base64, open_image
from tim_plugin.doctor.rescore.changes import Pass
from tim_plugin.doctor.rows import Row
from tim_plugin.errors import TimError
from tim_plugin.hf.vision import image_inputs, image_token_id, process_images

_REMEMBERED = 4


class Pixels:
    """Processes captured images with the checkpoint's own image processor."""

    def __init__(self, image_processor: Any) -> None:
        self._image_processor = image_processor
        self._recent: dict[object, dict[str, Tensor]] = {}

    def of_row(self, row: Row) -> dict[str, Tensor]:
        try:
            return self.of_files([row.image_files], row.image_options)
        except TimError as error:
            raise TimError(f"{row.where}: an image in image_data cannot be used: {error}") from None

    def of_files(self, rows: list[tuple[str, ...]], options: Mapping[str, Any]) -> dict[str, Tensor]:
        """Each row's files are in base64."""
        key = (*rows, json.dumps(options))
        if key not in self._recent:
            images = [[open_image(from_base64(file)) for file in files] for files in rows]
            self._recent = dict(list(self._recent.items())[1 - _REMEMBERED :])
            self._recent[key] = process_images(self._image_processor, images, options)
        return self._recent[key]

    def inputs(self, run: Pass, rows: list[Row], text: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns what to add to the inputs for the `text`.

        A row whose placeholders a change has cut goes without images.
        """
        image_id = image_token_id(run.model.config)
        is_shown = [
            bool(files) and (ids == image_id).sum() == (row.token_ids == image_id).sum()
            for files, ids, row in zip(run.images, run.token_ids, rows, strict=True)
        ]
        if not any(is_shown):
            return {}
        ids = text["input_ids"]
        is_blind = ~torch.tensor(is_shown, device=ids.device)[:, None]
        ids = ids.masked_fill(is_blind & (ids == image_id), 0)  # or they would take the other rows' images
        files = [files for files, shown in zip(run.images, is_shown, strict=True) if shown]
        pixels = self.of_files(files, rows[is_shown.index(True)].image_options)
        inputs = image_inputs(run.model, pixels, ids) | {"input_ids": ids}
        if find_positions := getattr(run.model.base_model, "get_rope_index", None):
            try:
                positions, _ = find_positions(attention_mask=text["attention_mask"], **_for_positions(inputs))
            except (RuntimeError, StopIteration):  # a change has moved the images, and their grids no longer fit
                return {}
            moved_by = text["position_ids"] - torch.arange(ids.shape[1], device=ids.device)
            inputs["position_ids"] = (positions + moved_by).clamp(min=0)
        return inputs


def _for_positions(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: inputs[name] for name in ("input_ids", "image_grid_thw", "mm_token_type_ids") if name in inputs}
