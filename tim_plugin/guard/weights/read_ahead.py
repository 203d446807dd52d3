"""Takes the sums of all of a layer's experts at once, where they are sent one by one as views of a packed tensor."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tim_plugin.guard.weights.device_sums import DeviceSums
from tim_plugin.guard.weights.sums import ChecksumLayout

# The sums that hold a tensor's words, and its first row in them.
Place = tuple[DeviceSums, int]


@dataclass
class _Reading:
    layout: ChecksumLayout
    version: int
    # By the matrix's offset in the storage.
    unused: dict[int, Place]
    is_trusted: bool = True


class ReadAhead:
    """It keeps no packed tensor alive, and gives each matrix's sums once.

    A sender may fill one buffer again and again, so a matrix that comes a second time is read a second time.
    """

    def __init__(self, read: Callable[[Tensor, ChecksumLayout], Place]) -> None:
        self._read = read
        self._readings = WeakTensorKeyDictionary()

    def place_of(self, matrix: Tensor, layout: ChecksumLayout) -> Place | None:
        """Returns None if `matrix` has to be read by itself."""
        packed = matrix._base
        if packed is None or not _is_run_of(packed, matrix, layout):
            return None
        reading = self._readings.get(packed)
        if reading is None or not reading.unused:
            reading = self._readings[packed] = self._read_all(packed, layout)
        offset = matrix.storage_offset()
        # After a surprise the rest are read one by one. Reading all again each time would cost their number squared.
        is_unchanged = (reading.layout, reading.version) == (layout, packed._version)
        reading.is_trusted &= is_unchanged and offset in reading.unused
        return reading.unused.pop(offset) if reading.is_trusted else None

    def _read_all(self, packed: Tensor, layout: ChecksumLayout) -> _Reading:
        stack = packed.detach().view(-1, layout.height, layout.width)
        sums, first = self._read(stack, layout)
        start = int(stack.storage_offset())
        places = {start + index * layout.height * layout.width: (sums, first + index) for index in range(len(stack))}
        return _Reading(layout, packed._version, places)


def _is_run_of(packed: Tensor, matrix: Tensor, layout: ChecksumLayout) -> bool:
    """Returns whether `matrix` is whole rows of one of the matrices in `packed`, as an expert's gate is of
    `gate_up_proj`.
    """
    if packed.dim() != 3 or type(packed) is not type(matrix) or packed.dtype != matrix.dtype or packed.is_inference():
        return False
    _, height, width = packed.shape
    fits = matrix.shape == (layout.height, width) and width == layout.width and height % layout.height == 0
    return fits and packed.is_contiguous() and matrix.is_contiguous()
