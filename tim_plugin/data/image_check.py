"""Checks that the trainer is given the images that the engine saw. It compares digests and grids, and no pixels."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tim_plugin.data.findings import Side
from tim_plugin.data.images import ImageId

Images = Sequence[ImageId]
# An image's patches in time, height and width.
Grid = Sequence[int]
Kind = Literal["missing_image", "image_order", "image_size", "wrong_image", "image_tokens", "image_positions"]


@dataclass(frozen=True)
class ImageDifference:
    """`side` has departed, and `what` says how."""

    kind: Kind
    side: Side
    what: str


@dataclass(frozen=True)
class RowImages:
    """`digests` are those of the side that has not departed, and `options` are the processor's."""

    digests: list[str]
    options: dict[str, Any] = field(default_factory=dict)
    difference: ImageDifference | None = None
    is_checked: bool = True

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "RowImages":
        difference = fields["difference"] and ImageDifference(**fields["difference"])
        return cls(fields["digests"], fields["options"], difference, fields["is_checked"])


class EnginePrompt(NamedTuple):
    """What an engine made of a prompt. It processes the images itself, and writes their placeholders again.

    `runs` has the length of each run of placeholders. `checksum` is of the ids, and `positions` of multimodal RoPE's.
    """

    length: int
    checksum: int
    runs: list[int]
    grids: list[list[int]] | None = None
    positions: int | None = None

    @classmethod
    def of(
        cls, ids: Sequence[int], image_id: int, grids: list[list[int]] | None, positions: ArrayLike | None
    ) -> "EnginePrompt":
        runs = [end - start for start, end in placeholder_runs(np.asarray(ids), image_id)]
        return cls(len(ids), checksum(ids), runs, grids, None if positions is None else checksum(positions))


class EngineImages(NamedTuple):
    """What is known of one call: the length of the prompt that was sent, its images, and what the engine reports."""

    prompt_length: int
    images: Images
    prompt: EnginePrompt | None


@dataclass
class TrainerImages:
    """What is known so far of a row's inputs to the trainer.

    Attributes:
        filled: how many placeholders its pixels stand for.
        positions: multimodal RoPE's, [3, tokens]. `merge` patches to a side make one token.
    """

    token_ids: NDArray[np.integer]
    image_id: int
    images: Images
    filled: int | None = None
    grids: list[list[int]] | None = None
    positions: NDArray[np.integer] | None = None
    merge: int | None = None


def compare_images(calls: Sequence[EngineImages], trainer: TrainerImages, given: Images = ()) -> ImageDifference | None:
    """Returns the first difference.

    `calls` sampled the row's tokens, in order, and `given` are the data set's images.
    """
    for call in calls:
        if difference := _compare_lists(call, trainer, given) or _compare_prompts(call, trainer):
            return difference
    placeholders = int(np.count_nonzero(trainer.token_ids == trainer.image_id))
    if trainer.filled is not None and trainer.filled != placeholders:
        is_sampled = len(calls) and trainer.image_id in trainer.token_ids[calls[-1].prompt_length :]
        what = f"the row has {placeholders} placeholder tokens, and the trainer's pixels fill {trainer.filled}"
        if not trainer.filled and trainer.images:
            return ImageDifference("missing_image", "trainer", what)
        return ImageDifference("image_size" if trainer.images and not is_sampled else "image_tokens", "trainer", what)
    prompt = calls[-1].prompt if calls else None
    return _compare_grids(prompt, trainer) or _compare_positions(prompt, trainer)


def unsent_image(ids: NDArray[np.integer], image_id: int, sent: Images, given: Images) -> ImageDifference | None:
    """Returns whether a request that has no answer lacks one of the data set's images, and has its placeholder."""
    if len(sent) >= len(given) or len(sent) >= len(placeholder_runs(ids, image_id)):
        return None
    what = (
        f"the engine was sent {len(sent)} of the prompt's {len(given)} images: it lacks {_first_lacking(given, sent)}"
    )
    return ImageDifference("missing_image", "engine", what)


def checksum(values: ArrayLike) -> int:
    return zlib.crc32(np.asarray(values, dtype="<i8").tobytes())


def placeholder_runs(ids: NDArray[np.integer], image_id: int) -> list[tuple[int, int]]:
    """Returns the start and the end of each."""
    edges = np.flatnonzero(np.diff(ids == image_id, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def one_placeholder_each(ids: Sequence[int], image_id: int, images: int) -> list[int]:
    """Returns the prompt in the form that SGLang needs to keep its ids.

    One with another number of runs than `images` stays whole.
    """
    if len(placeholder_runs(np.asarray(ids), image_id)) != images:
        return list(ids)
    return [token for index, token in enumerate(ids) if token != image_id or not index or ids[index - 1] != image_id]


def mrope_positions(ids: NDArray[np.integer], image_id: int, grids: Sequence[Grid], merge: int) -> NDArray | None:
    """Returns multimodal RoPE's positions, [3, tokens], or None if the grids do not fit the placeholders.

    Text counts on along all three axes. An image that starts at p has (p, p + row, p + column), and the text after it
    starts one past the highest of those (Qwen2-VL, arXiv:2409.12191).
    """
    runs = placeholder_runs(ids, image_id)
    shapes = [(frames, height // merge, width // merge) for frames, height, width in grids]
    if [end - start for start, end in runs] != [np.prod(shape) for shape in shapes]:
        return None
    positions = np.tile(np.arange(len(ids)), (3, 1))
    for (start, end), shape in zip(runs, shapes, strict=True):
        positions[:, start:end] = positions[0, start] + np.indices(shape).reshape(3, -1)
        positions[:, end:] -= end - start - max(shape)
    return positions


def _compare_lists(call: EngineImages, trainer: TrainerImages, given: Images) -> ImageDifference | None:
    """The engine's are those that the tokens were sampled with, so it departs only from the data set or the tokens."""
    engine = list(call.images)
    own = list(trainer.images)
    has_later = trainer.image_id in trainer.token_ids[call.prompt_length :]
    has_engine_departed = engine[: len(given)] != list(given) and own[: len(given)] == list(given)
    side: Side = "engine" if has_engine_departed else "trainer"
    if own == engine or (has_later and own[: len(engine)] == engine and not has_engine_departed):
        return None
    counts = f"the trainer has {len(own)} and the engine {len(engine)} of the images"
    if len(own) < len(engine):
        return ImageDifference("missing_image", "trainer", f"{counts}: the trainer lacks {_first_lacking(engine, own)}")
    if len(own) > len(engine) and (not has_later or (has_engine_departed and len(engine) < len(given))):
        what = f"{counts}: the engine lacks {_first_lacking(own, engine)}"
        return ImageDifference("missing_image", "engine", what)
    index = next(index for index, image in enumerate(engine) if image != own[index])
    theirs = engine[index]
    ours = own[index]
    if sorted(engine) == sorted(own[: len(engine)]):
        place = own.index(theirs, index)
        return ImageDifference(
            "image_order", side, f"the engine's image {index + 1} is the trainer's image {place + 1}"
        )
    what = f"image {index + 1} is ({theirs}) in the engine, and ({ours}) in the trainer"
    is_resized = (theirs.width, theirs.height) != (ours.width, ours.height)
    return ImageDifference("image_size" if is_resized else "wrong_image", side, what)


def _first_lacking(whole: Images, part: Images) -> str:
    index = next((index for index, image in enumerate(part) if image != whole[index]), len(part))
    return f"image {index + 1} ({whole[index]})"


def _compare_prompts(call: EngineImages, trainer: TrainerImages) -> ImageDifference | None:
    sent = trainer.token_ids[: call.prompt_length]
    prompt = call.prompt
    if prompt is None or (prompt.length, prompt.checksum) == (len(sent), checksum(sent)):
        return None
    runs = [end - start for start, end in placeholder_runs(sent, trainer.image_id)]
    if runs == prompt.runs:
        what = (
            f"the engine encoded the text around the images again, and got {prompt.length} different ids in place of "
            f"{len(sent)}"
        )
        return ImageDifference("image_tokens", "engine", what)
    what = f"the engine ran on {sum(prompt.runs)} placeholder tokens, where it was sent {sum(runs)}"
    if len(runs) == len(prompt.runs) == len(call.images):
        index = next(index for index, length in enumerate(runs) if length != prompt.runs[index])
        what = f"image {index + 1} took {prompt.runs[index]} tokens in the engine, and has {runs[index]} in the row"
        return ImageDifference("image_size", "engine", what)
    return ImageDifference("image_tokens" if call.images else "missing_image", "engine", what)


def _compare_grids(prompt: EnginePrompt | None, trainer: TrainerImages) -> ImageDifference | None:
    if not prompt or not prompt.grids or not trainer.grids:
        return None
    for index, (theirs, ours) in enumerate(zip(prompt.grids, trainer.grids, strict=False)):
        if theirs != ours:
            what = f"image {index + 1} has the grid {theirs} in the engine, and {ours} in the trainer"
            return ImageDifference("image_size", "unknown", what)
    return None


def _compare_positions(prompt: EnginePrompt | None, trainer: TrainerImages) -> ImageDifference | None:
    """An engine that does not report its positions is taken to follow the formula."""
    if trainer.positions is None or not trainer.grids or not trainer.merge:
        return None
    expected = mrope_positions(trainer.token_ids, trainer.image_id, trainer.grids, trainer.merge)
    if expected is None:
        what = f"the runs of placeholder tokens do not fit the trainer's grids {trainer.grids}"
        return ImageDifference("image_size", "trainer", what)
    is_reported = prompt is not None and prompt.positions is not None
    if prompt and is_reported and prompt.positions != checksum(expected[:, : prompt.length]):
        if prompt.positions == checksum(trainer.positions[:, : prompt.length]):
            return None
        what = "the engine's positions match neither the trainer's nor the image grids"
        return ImageDifference("image_positions", "engine", what)
    differs = (trainer.positions != expected).any(0)
    if not differs.any():
        return None
    index = int(differs.argmax())
    found = trainer.positions[:, index].tolist()
    what = f"token {index} has the position {found} in the trainer, where the grids give {expected[:, index].tolist()}"
    return ImageDifference("image_positions", "trainer", what)
