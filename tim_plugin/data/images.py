"""An image's identity, and its form in a file. Pillow is needed only where there are images."""

import base64
import hashlib
import io
from dataclasses import dataclass
from typing import Any, NamedTuple

from tim_plugin.errors import TimError

# A `PIL.Image.Image`.
Image = Any
# The largest that is decoded: 8K video's frames fit.
MAX_PIXELS = 1 << 25
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_DIGEST_LENGTH = 32


class ImageId(NamedTuple):
    """The digest is of the pixels, so it does not depend on the file that they came from."""

    digest: str
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}, digest {self.digest[:8]}"


@dataclass(frozen=True, eq=False)
class ImageFile:
    """A PNG or a JPEG in RGB, and the digest of its pixels."""

    digest: str
    file: bytes

    def data_url(self) -> str:
        kind = "png" if self.file.startswith(b"\x89PNG") else "jpeg"
        return f"data:image/{kind};base64,{as_base64(self.file)}"


def is_image(value: object) -> bool:
    """Returns whether it is decoded. An engine also takes paths, addresses and tensors."""
    return hasattr(value, "getbands")


def identify(image: Image) -> ImageId:
    pixels = image if image.mode == "RGB" else image.convert("RGBA")
    digest = hashlib.sha256(f"{pixels.mode} {pixels.size}".encode())
    digest.update(pixels.tobytes())
    return ImageId(digest.hexdigest()[:_DIGEST_LENGTH], *image.size)


def as_png(image: Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def as_base64(file: bytes) -> str:
    return base64.b64encode(file).decode()


def from_base64(text: str) -> bytes:
    """Line breaks and missing padding pass."""
    letters = "".join(text.split())
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        raise TimError("it is not base64") from None


def open_image(file: bytes) -> Image:
    """Returns the first frame. Its size is checked before a pixel is decoded."""
    try:
        from PIL import Image as pillow
    except ImportError:
        raise TimError("reading an image needs Pillow: pip install pillow") from None
    too_large = f"the limit is {MAX_PIXELS} pixels"
    try:
        image = pillow.open(io.BytesIO(file), formats=_FORMATS)
        if image.width * image.height <= MAX_PIXELS:
            image.load()
            return image
    except pillow.DecompressionBombError:
        raise TimError(f"it is too large: {too_large}") from None
    except pillow.UnidentifiedImageError:
        raise TimError("it is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # each decoder has its own
        raise TimError(f"its file is damaged: {error}") from None
    raise TimError(f"it is {image.width}x{image.height}, and {too_large}")
