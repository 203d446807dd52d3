"""The images of recent rollouts, each held once, until a capture asks for some."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from tim_plugin.data.images import Image, as_png, identify

# Pillow holds a pixel in four bytes, so this is 256 MiB.
_PIXELS = 1 << 26


class ImageStore:
    """The oldest make room for new ones. Rollouts add to it while another thread reads."""

    def __init__(self, pixels: int = _PIXELS) -> None:
        self._room = pixels
        self._images: OrderedDict[str, tuple[Image, int]] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, digest: str, image: Image) -> None:
        with self._lock:
            if digest not in self._images:
                self._images[digest] = image, image.width * image.height
                self._room -= image.width * image.height
            self._images.move_to_end(digest)
            while self._room < 0:
                _, (_, pixels) = self._images.popitem(last=False)
                self._room += pixels

    def files(self, digests: Iterable[str], budget: float) -> dict[str, bytes]:
        """Encodes the first images that it has as PNG, until they pass `budget` bytes."""
        files = {}
        for digest in digests:
            with self._lock:
                image, _ = self._images.get(digest, (None, 0))
            # An agent may have drawn on it since.
            if budget > 0 and image is not None and identify(image).digest == digest:
                files[digest] = as_png(image if image.mode == "RGB" else image.convert("RGBA"))
                budget -= len(files[digest])
        return files
