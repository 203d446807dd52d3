"""Runs where Triton can be imported: the fingerprint's kernel, on a simulated GPU or compiled."""

import sys
from unittest import mock

import torch

from tests.triton_builds import building
from tim_plugin import fingerprint
from tim_plugin.guard.weights import fused_sums, triton_sums
from tim_plugin.guard.weights.sums import ChecksumLayout

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def weights(dtype, device="cpu"):
    torch.manual_seed(0)
    # Ties of both roundings, overflows, subnormals and zeros.
    edges = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65520, -3.4e38, torch.inf, 1e-7, -1e-40, 0, -0.0]
    tensors = {
        "wide": torch.randn(3, 530),
        "tall": torch.randn(530, 3),
        "turned": torch.randn(20, 33).T,
        "sliced": torch.randn(40, 64).to(device, dtype)[3::2, 5:40],
        "edges": torch.tensor(edges),
        "one": torch.ones(1),
        "empty": torch.ones(0),
        "mlp.experts.gate_up_proj": torch.randn(5, 32, 48),
        **{f"moe.experts.{index}.down_proj.weight": torch.randn(16, 16) for index in range(7)},
    }
    return {name: values.to(device, dtype) for name, values in tensors.items()}


def interpret():
    fused_sums.WAITING = 200  # so that the experts fill several slabs
    for own, dtypes in [(BF16, ()), (BF16, (FP16,)), (FP16, (BF16,)), (FP32, (BF16,)), (FP32, (BF16, FP16))]:
        expected = fingerprint(weights(own), dtypes).to_bytes()
        fused_sums.checked_kernel.cache_clear()
        with mock.patch.object(triton_sums, "add_lines", wraps=triton_sums.add_lines) as spy:
            assert fingerprint(weights(own, "cuda"), dtypes).to_bytes() == expected, (own, dtypes)
        assert spy.call_count == len(weights(own)) + fused_sums.checked_kernel.cache_info().misses
        with mock.patch.object(fused_sums, "find_kernel", return_value=None):
            assert fingerprint(weights(own, "cuda"), dtypes).to_bytes() == expected, (own, dtypes)

    check = fused_sums.checked_kernel.__wrapped__
    assert check(torch.device("cuda"), FP32, (BF16,)) is triton_sums.add_lines
    triton_sums._launch_of.cache_clear()
    with mock.patch.object(triton_sums, "SAMPLE_STRIDE", 1):
        assert check(torch.device("cuda"), FP32, (BF16,)) is None
    print("interpreted")


def compile_all():
    for own, dtypes, width in [(BF16, (BF16,), 256), (FP16, (FP16, BF16), 1), (FP32, (FP32, BF16, FP16), 256)]:
        layout, lines = ChecksumLayout(64, width, own, dtypes, 16, (64,)), torch.zeros(1, dtype=torch.int32)
        with building() as binaries:
            triton_sums.add_lines(torch.zeros(1, 64, width, dtype=own), layout, lines, 0)
        assert len(binaries) == 2
        assert width == 1 or all("ld.global.v4" in binary.asm["ptx"] for binary in binaries)  # 16 bytes a thread
    print("compiled")


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_all}[sys.argv[1]]()
