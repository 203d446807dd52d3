"""Follows a rollout's images to the engine and to the trainer's inputs, and adds the verdict to its trace."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from tim_adapters.patch import Original, install_methods, patch
from tim_adapters.verl import compat
from tim_adapters.verl.fields import PROMPT_FIELD, TRACE_FIELD
from tim_plugin import TimError
from tim_plugin.data.calls import EngineCall
from tim_plugin.data.image_check import (
    EngineImages,
    EnginePrompt,
    ImageDifference,
    RowImages,
    TrainerImages,
    compare_images,
    unsent_image,
)
from tim_plugin.data.image_store import ImageStore
from tim_plugin.data.images import Image, ImageId, identify, is_image
from tim_plugin.failures import Failures
from tim_plugin.hf.vision import filled_placeholders, image_token_id, mrope_merge
from tim_plugin.log import Throttle, logger

_UNCHECKED = "a row's images are not checked"
_MOST_LOST = 1024


@dataclass
class _Row:
    """A trajectory on its way through veRL's post-processing."""

    output: Any
    calls: list[EngineImages]
    trainer: TrainerImages
    verdict: RowImages | None = None


@dataclass
class _Episode:
    """`known` has each image by its `id`, so that one which every turn repeats is read once.

    `unsent` is what the call in progress lacks, which an engine may refuse it for.
    """

    name: str
    given: Sequence[ImageId] = ()
    known: dict[int, tuple[Image, ImageId]] = field(default_factory=dict)
    calls: dict[EngineCall, EngineImages] = field(default_factory=dict)
    rows: list[_Row] = field(default_factory=list)
    current: _Row | None = None
    unsent: ImageDifference | None = None

    async def identify(self, images: Sequence[Image] | None, afresh: bool = False) -> list[ImageId] | None:
        """Returns None if one is not decoded."""
        images = [images] if is_image(images) else list(images or ())
        if not all(map(is_image, images)):
            return None
        for image in images:
            known = self.known.get(id(image))
            if afresh or not known or known[1][1:] != image.size:
                self.known[id(image)] = image, await asyncio.to_thread(identify, image)
        return [self.known[id(image)][1] for image in images]


_episode: ContextVar[_Episode | None] = ContextVar("tim_images", default=None)


class ImageTracer:
    """It serves a worker whose model takes images. `lost` has the rows that veRL could not pass on to the trainer."""

    def __init__(self, worker: Any, keeps_images: bool) -> None:
        self.store = ImageStore() if keeps_images else ImageStore(0)
        self.lost: list[tuple[str, ImageDifference]] = []
        self._processor = worker.processor
        self._image_id = image_token_id(worker.model_config.hf_config) or -1
        self._merge = mrope_merge(worker.model_config.hf_config)
        self._failures = Failures("The image check")
        self._throttle = Throttle()
        worker.tim_images = self  # for the driver's calls
        install_methods(self, on=worker)
        with suppress(TimError):  # without the data set's images, fewer differences are put down to the engine
            _note_given.install(self._failures)

    @contextmanager
    def following(self, name: str) -> Iterator[None]:
        """Wraps a training rollout. veRL fails on some differences, and then drops the prompt's whole group."""
        episode = _Episode(name)
        token = _episode.set(episode)
        try:
            yield
        except Exception:
            found = (row.verdict.difference for row in episode.rows if row.verdict)
            if (difference := next(filter(None, found), episode.unsent)) and len(self.lost) < _MOST_LOST:
                self.lost.append((name, difference))
            raise
        finally:
            _episode.reset(token)

    async def sent(self, prompt_ids: list[int], images: Sequence[Image] | None) -> list[ImageId] | None:
        """Call this before an engine call, since the agent loop may change its list afterwards."""
        with self._failures.contained(_UNCHECKED):
            if (episode := _episode.get()) and (sent := await episode.identify(images)) is not None:
                episode.unsent = unsent_image(np.array(prompt_ids), self._image_id, sent, episode.given)
                return sent
        return None

    def note_call(self, call: EngineCall, sent: list[ImageId] | None, extra: dict[str, Any]) -> None:
        reported = extra.pop(PROMPT_FIELD, None)
        if (episode := _episode.get()) and sent is not None:
            episode.unsent = None
            episode.calls[call] = EngineImages(call.prompt_length, sent, reported and EnginePrompt(*reported))

    async def check(self, output: Any, calls: Sequence[EngineCall]) -> None:
        """Call this once its trace is attached. `calls` sampled its tokens."""
        with self._failures.contained(_UNCHECKED):
            episode = _episode.get()
            if not episode or not calls:
                return
            images = await episode.identify((output.multi_modal_data or {}).get("images"), afresh=True)
            if images is None or not all(call in episode.calls for call in calls):
                _amend(output, RowImages([], is_checked=False))
                return
            ids = np.array([*output.prompt_ids, *output.response_ids])
            row = _Row(output, [episode.calls[call] for call in calls], TrainerImages(ids, self._image_id, images))
            if images or row.calls[-1].images or self._image_id in ids[: calls[-1].prompt_length]:
                episode.rows.append(row)
                self._judge(episode, row)

    @patch(f"{compat.AGENT_WORKER}._compute_multi_modal_inputs", expects=("output", "input_ids"))
    def _inputs(self, original: Original, output: Any, input_ids: Tensor) -> dict[str, Tensor]:
        """With images: checks the trainer's grids."""
        inputs = original(output, input_ids)
        with self._failures.contained(_UNCHECKED):
            if episode := _episode.get():
                episode.current = row = next((row for row in episode.rows if row.output is output), None)
                if row:
                    grids = inputs.get("image_grid_thw")
                    row.trainer.grids = None if grids is None else grids.tolist()
                    row.trainer.filled = filled_placeholders(self._processor, inputs)
                    row.trainer.merge = None if "video_grid_thw" in inputs else self._merge
                    self._judge(episode, row)
        return inputs

    @patch(f"{compat.AGENT_WORKER}._compute_position_ids", expects=("input_ids", "attention_mask"))
    def _positions(
        self, original: Original, input_ids: Tensor, attention_mask: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """With images: checks the trainer's positions."""
        positions = original(input_ids, attention_mask, *args, **kwargs)
        with self._failures.contained(_UNCHECKED):
            if (episode := _episode.get()) and (row := episode.current):
                # Of four rows, the first is the text's own.
                axes = positions[0, -3:] if positions.dim() == 3 else positions.expand(3, -1)
                row.trainer.positions = axes[:, attention_mask[0].bool()].numpy()
                self._judge(episode, row)
        return positions

    def _judge(self, episode: _Episode, row: _Row) -> None:
        if row.verdict and row.verdict.difference:
            return
        difference = compare_images(row.calls, row.trainer, episode.given)
        is_trainers = difference is not None and difference.side != "engine"
        digests = [image.digest for image in (row.calls[-1].images if is_trainers else row.trainer.images)]
        for image, identity in episode.known.values():
            if identity.digest in digests:
                self.store.add(identity.digest, image)
        options = json.loads(json.dumps(getattr(row.output, "mm_processor_kwargs", None) or {}, default=dict))
        row.verdict = RowImages(digests, options, difference, all(call.prompt for call in row.calls if call.images))
        _amend(row.output, row.verdict)
        # The trainer's forward pass may fail on this row before the guard has seen it.
        if difference and self._throttle.is_due(difference.kind):
            logger.warning("The two sides' images differ in trajectory %s: %s.", episode.name, difference.what)


@patch(f"{compat.AGENT_LOOP}.process_multi_modal_info", expects=("messages",))
async def _note_given(failures: Failures, original: Original, loop: object, messages: object) -> dict[str, Any]:
    """With images: notes those of the data set, by which a difference is put down to a side."""
    media = await original(loop, messages)
    with failures.contained(_UNCHECKED):
        if (episode := _episode.get()) and not episode.given and not episode.calls:
            episode.given = await episode.identify(media.get("images")) or ()
    return media


def _amend(output: Any, verdict: RowImages) -> None:
    if trace := output.extra_fields.get(TRACE_FIELD):
        output.extra_fields[TRACE_FIELD] = json.dumps(json.loads(trace) | {"images": asdict(verdict)})


def take_lost(worker: Any) -> list[tuple[str, ImageDifference]]:
    tracer = worker.tim_images
    lost = tracer.lost
    tracer.lost = []
    return lost


def image_files(worker: Any, digests: Sequence[str], budget: float) -> dict[str, bytes]:
    return worker.tim_images.store.files(digests, budget)
