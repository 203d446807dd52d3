"""Runs where Triton can be imported: the float32 head's kernels, on a simulated GPU or compiled."""

import sys
from unittest import mock

import torch

from benchmarks.gpu.parts import head
from benchmarks.gpu.sheet import Sheet
from tests.fixtures.shapes import SIZES
from tests.triton_builds import building
from tim_plugin.align import head_log_probs, head_passes, triton_head


def interpret():
    device = torch.device("cuda", 0)
    assert head_passes.checked_kernels(device) is triton_head
    entries = []
    with mock.patch.dict(SIZES, cuda=SIZES["cpu"]), mock.patch.object(head_log_probs, "_MIN_BLOCKS", 3):
        head.sets_and_others(Sheet("cuda", entries.append))
        head.check_paths(Sheet("cuda", entries.append), torch.float16)  # the interpreter has no bf16
    assert {entry["status"] for entry in entries} == {"passed"}, entries
    with mock.patch.object(triton_head, "add_sums", side_effect=lambda *arguments: arguments[-1].fill_(1)):
        assert head_passes.checked_kernels.__wrapped__(device) is head_passes
    print("interpreted")


def compile_all():
    values = torch.zeros(4, 2048)
    column = torch.zeros(4, 1)
    with building() as binaries:
        for rows in (2, 3):
            triton_head.add_sums(values, 0, column, column.long(), column, torch.zeros(rows, 4))
        for curve, dtype in ((None, torch.bfloat16), (column, torch.float32)):
            triton_head.gradient(values, 0, column, column, column, curve, column.long(), column, dtype)
    assert len(binaries) == 8
    assert all("ld.global.v4" in binary.asm["ptx"] for binary in binaries)  # 16 bytes a thread
    print("compiled")


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_all}[sys.argv[1]]()
