"""Reads a request's images, each once, and has the chat template and the model's processor write their placeholders."""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from tim_plugin.data.images import Image, ImageFile, as_png, from_base64, identify, open_image
from tim_plugin.errors import TimError
from tim_plugin.proxy.chat.marks import DIGEST, FILE, MARK, mark, split_marks
from tim_plugin.proxy.chat.messages import Message
from tim_plugin.proxy.chat.trials import Messages
from tim_plugin.proxy.errors import ApiError, context_full
from tim_plugin.proxy.limits import MAX_IMAGE_BYTES, MAX_IMAGES, MAX_NEW_PIXELS

_BEFORE = "TrialBefore"
_AFTER = "TrialAfter"
_ORIENTATION = 0x0112  # EXIF's tag


@dataclass(frozen=True, eq=False)
class PromptImage(ImageFile):
    """`placeholder` is the text that the processor writes for it, which takes so many `tokens`."""

    placeholder: str
    tokens: int


class Vision:
    """`render` is the chat template, and `options` are the processor's. Raises TimError if the two do not fit."""

    def __init__(self, processor: Any, options: Mapping[str, Any], render: Callable[[Messages], str]) -> None:
        self._processor = copy.copy(processor)
        self._processor.tokenizer = copy.deepcopy(processor.tokenizer)  # others change the settings of theirs
        self._options = dict(options)
        self._token = str(getattr(processor, "image_token", None))
        self.token_id: int = processor.tokenizer.convert_tokens_to_ids(self._token)
        # By the hash of the text that they came as, for as long as any session holds them.
        self._read: WeakValueDictionary[bytes, PromptImage] = WeakValueDictionary()
        try:
            text = render([{"role": "user", "content": _as_parts([_BEFORE, _AFTER])}])
        except ApiError as error:
            raise TimError(f"the chat template takes no image. {error}".rstrip(".")) from None
        self._in_text = text.partition(_BEFORE)[2].partition(_AFTER)[0]
        if self._in_text.count(self._token) != 1:
            raise TimError("the chat template does not write the processor's token for an image")

    def read(self, messages: Sequence[Message], held: Mapping[str, PromptImage], limit: int) -> dict[str, PromptImage]:
        """Returns the messages' images, by the digests that take their files' places there.

        A session has `held` some.
        """
        if (count := sum(message.content.count(MARK) for message in messages) // 2) > MAX_IMAGES:
            raise ApiError(400, f"The request has {count} images, and the limit is {MAX_IMAGES}.", param="messages")
        found: dict[str, PromptImage] = {}
        number = tokens = pixels = 0
        for message in messages:
            texts, marks = split_marks(message.content)
            for place, given in enumerate(marks):
                number += 1
                if given.startswith(FILE):
                    picture, decoded = self._picture(given.removeprefix(FILE), held, number)
                    pixels += decoded
                else:
                    picture = held[given.removeprefix(DIGEST)]
                found[picture.digest] = picture
                texts[place] += mark(DIGEST, picture.digest)
                tokens += picture.tokens
                if tokens > limit:
                    raise context_full(limit, "more")
                if pixels > MAX_NEW_PIXELS:
                    raise _refusal(number, f"a request's new images have at most {MAX_NEW_PIXELS} pixels in all")
            message.content = "".join(texts)
        return found

    def for_template(self, messages: Messages) -> tuple[Messages, list[str]]:
        """Returns the messages with the images in the form that the template takes, and their digests in order."""
        written = []
        digests = []
        for message in messages:
            content = message["content"]
            if isinstance(content, str) and MARK in content:
                texts, marks = split_marks(content)
                digests += [given.removeprefix(DIGEST) for given in marks]
                # Many templates take only text as a tool's result.
                if message["role"] == "user":
                    message = {**message, "content": _as_parts(texts)}
                else:
                    message = {**message, "content": self._in_text.join(texts)}
            written.append(message)
        return written, digests

    def expand(self, text: str, pictures: Sequence[PromptImage]) -> str:
        """Returns the template's text, with each image's placeholder as the processor writes it."""
        *texts, last = text.split(self._token)
        if len(texts) != len(pictures):
            problem = f"The chat template wrote {self._token} {len(texts)} times for {len(pictures)} images."
            raise ApiError(400, problem, param="messages")
        return "".join(before + picture.placeholder for before, picture in zip(texts, pictures, strict=True)) + last

    def _picture(self, text: str, held: Mapping[str, PromptImage], number: int) -> tuple[PromptImage, int]:
        """Also returns how many pixels had to be decoded."""
        if len(text) * 3 // 4 > MAX_IMAGE_BYTES:
            raise _refusal(number, f"it has {len(text) * 3 // 4} bytes, and the limit is {MAX_IMAGE_BYTES}")
        key = hashlib.sha256(text.encode()).digest()
        if picture := self._read.get(key):
            return held.get(picture.digest, picture), 0
        try:
            file = from_base64(text)
            given = open_image(file)
            image = _upright_rgb(given)
            digest = identify(image).digest
            # An engine has its own ways with any other file.
            is_plain = image is given and given.format in ("PNG", "JPEG")
            picture = held.get(digest) or PromptImage(
                digest, file if is_plain else as_png(image), *self._process(image)
            )
        except Exception as error:  # Pillow and each processor have their own
            raise _refusal(number, str(error)[:300]) from None
        self._read[key] = picture
        return picture, image.width * image.height

    def _process(self, image: Image) -> tuple[str, int]:
        processed = self._processor(text=[self._token], images=[image], add_special_tokens=False, **self._options)
        ids = list(processed["input_ids"][0])
        return self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False), len(ids)


def _as_parts(texts: Sequence[str]) -> list[dict[str, str]]:
    """An image goes between each two texts."""
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
    return [part for part in parts[1:] if part.get("text") != ""]


def _upright_rgb(image: Image) -> Image:
    """Returns the image as a viewer shows it, on white. It is the same object if nothing had to change."""
    from PIL import Image as pillow
    from PIL import ImageOps

    if image.getexif().get(_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
        image = image.point(lambda value: value / 256)
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _refusal(number: int, reason: str) -> ApiError:
    return ApiError(400, f"Image {number} cannot be used: {reason.rstrip('.')}.", "invalid_image", "messages")
