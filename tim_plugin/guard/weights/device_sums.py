"""Takes the sums of tensors on any device, in plain torch, and never waits for that device.

Nothing is indexed with brackets, which fake CUDA tensors refuse on a machine with no GPU, where the tests count calls.
"""

import torch
from torch import Tensor

from tim_plugin.guard.weights import sums
from tim_plugin.guard.weights.sums import SAMPLE_STRIDE, SAMPLES, ChecksumLayout

# A chunk stays in a processor's cache while it is hashed, and keeps a GPU busy.
_CPU_CHUNK = 1 << 17
_GPU_CHUNK = 1 << 25
# The sums of rows and columns wait until they are this many, so that one set of calls turns them all into words.
WAITING = 1 << 20


class DeviceSums:
    """Holds the sums for the stacks of one layout on one device."""

    def __init__(self, layout: ChecksumLayout, device: torch.device) -> None:
        self._layout = layout
        self._chunk = _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK
        places = torch.arange(1, 2 * SAMPLES, 2, device=device)
        self._sampled = places * layout.height // (2 * SAMPLES), places * SAMPLE_STRIDE % layout.width
        self._lines: list[tuple[Tensor, Tensor, Tensor]] = []
        self._words: list[Tensor] = []
        self._count = self._waiting = 0

    def add(self, stack: Tensor) -> int:
        """Returns the row of `words` at which its matrices start."""
        if stack.numel() > self._chunk:
            by_row, by_column = self._chunked(stack)
        else:
            by_row, by_column = self._whole(stack)
        sample = torch.ops.aten.index(stack, [None, *self._sampled])
        self._lines.append((by_row, by_column, sample.bfloat16()))
        self._waiting += by_row.numel() + by_column.numel()
        if self._waiting >= WAITING:
            self._fold()
        self._count += len(stack)
        return self._count - len(stack)

    def words(self) -> list[Tensor]:
        """Runs of rows, one for each matrix so far."""
        self._fold()
        return self._words

    def _whole(self, stack: Tensor) -> tuple[Tensor, Tensor]:
        """Returns, by matrix and dtype, the sum of each row and of each column."""
        lines = []
        for dtype in self._layout.dtypes:
            hashed = sums.hashes(stack.to(dtype))
            lines.append((_add_up(hashed), _add_up(hashed, 1)))
            del hashed  # before the next is made
        by_row, by_column = zip(*lines, strict=True)
        if len(lines) == 1:
            return by_row[0].unsqueeze(1), by_column[0].unsqueeze(1)
        return torch.stack(by_row, 1), torch.stack(by_column, 1)

    def _chunked(self, stack: Tensor) -> tuple[Tensor, Tensor]:
        count, height, width = stack.shape
        sizes = ((count, len(self._layout.dtypes), size) for size in (height, width))
        by_row, by_column = (torch.zeros(size, dtype=torch.int32, device=stack.device) for size in sizes)
        matrices = max(self._chunk // (height * width), 1)
        rows = max(self._chunk // width, 1)
        for some, their_rows, columns in zip(
            *(whole.split(matrices) for whole in (stack, by_row, by_column)), strict=True
        ):
            for chunk, its_rows in zip(some.split(rows, 1), their_rows.split(rows, 2), strict=True):
                of_rows, of_columns = self._whole(chunk)
                its_rows.add_(of_rows)
                columns.add_(of_columns)
        return by_row, by_column

    def _fold(self) -> None:
        if not self._lines:
            return
        by_row, by_column, sample = (torch.cat(runs) for runs in zip(*self._lines, strict=True))
        lines = by_row, by_column
        _, *blocks, _ = self._layout.spans
        places = (torch.arange(line.size(-1), dtype=torch.int32, device=line.device) for line in lines)
        fields = [
            *(_add_up(line * place).unsqueeze(-1) for line, place in zip(lines, places, strict=True)),
            *(_add_up(line.unflatten(-1, (count, -1))) for line, count in zip(lines, blocks, strict=True)),
            *(_add_up(run).unsqueeze(-1) for run in by_row.split(list(self._layout.segments), -1)),
        ]
        self._words.append(torch.cat([torch.cat(fields, -1).flatten(1), sample.float().view(torch.int32)], 1))
        self._lines = []
        self._waiting = 0


def _add_up(values: Tensor, dim: int = -1) -> Tensor:
    return values.sum(dim, dtype=torch.int32)
