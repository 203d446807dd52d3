"""Checks the Triton kernels without a GPU: `interpret` runs them on a simulated one, and `compile` builds them."""

import sys
from unittest import mock

import torch

from tests.fixtures import kernel_checks
from tests.fixtures.accuracy import randoms
from tests.triton_builds import building
from tim_plugin.exact import kernels, recurrence
from tim_plugin.exact.backends import matmul_tiles
from tim_plugin.exact.spans import Spans

PRODUCTS = ("matmul", "attention", "outer", "queries", "keys")


def interpret():
    from tests.align.models import tiny
    from tim_plugin import generate, make_exact, score

    for check in kernel_checks.CHECKS:  # the interpreter works in numpy, which has no bf16
        if check is not kernel_checks.check_delta_rule:
            check(torch.float32, "cuda")
    recurrence._ANCHOR_TOKENS = 8  # the interpreter is slow with each token
    kernel_checks.check_delta_rule(torch.float32, "cuda", (5, 1, 12))
    kernel_checks.check_linear(torch.float16, "cuda")
    kernel_checks.check_attention(torch.float16, "cuda", [(9, 64, 64)])
    hybrid = tiny("qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    for model in (tiny(num_hidden_layers=1, num_attention_heads=4, norm_topk_prob=True), hybrid):
        make_exact(model.cuda())
        trajectories = generate(model, [[5, 6, 7, 8, 9], [4]], 3)
        for trajectory, scores in zip(trajectories, score(model, trajectories), strict=True):
            assert scores.tolist() == trajectory.rollout_log_probs
    print("interpreted")


def compile_all():
    kernels.BACKENDS["cpu"] = kernels.BACKENDS["cuda"]
    with building() as binaries:
        launch_each_kernel()
    x = torch.ones(16, 16, dtype=torch.bfloat16)
    with building([90]) as on_hopper, mock.patch.object(matmul_tiles, "choose", side_effect=matmul_tiles.HOPPER):
        for _ in matmul_tiles.HOPPER:
            kernels.linear(x, x)
    assert all("wgmma" in binary.asm["ptx"] for binary in on_hopper)
    for binary in binaries + on_hopper:
        assert "atom." not in binary.asm["ptx"] and "tf32" not in binary.asm["ptx"]
        if binary.name in PRODUCTS and "*bf16" in binary.src.signature.values():
            assert "mma" in binary.asm["ptx"]  # tensor cores
    assert all("ld.global.v4" in binary.asm["ptx"] for binary in binaries if binary.name == "pointwise")
    print("compiled", *sorted({binary.name for binary in binaries}))


def launch_each_kernel():
    x, weight, q, k = randoms(torch.bfloat16, "cpu", (3, 256), (4, 256, 256), (3, 8, 128), (3, 2, 128))
    kernels.linear(x, weight[0].T, x[0], dtype=torch.float32)
    kernels.linear(x, weight.requires_grad_(), offsets=torch.tensor([0, 1, 1, 2, 3])).sum().backward()
    kernels.attention(q.requires_grad_(), k, k, Spans(*[torch.arange(3)] * 4), 0.1).sum().backward()
    kernels.linear(x, weight, weight[:, 0], offsets=torch.tensor([0, 1, 1, 2, 3]))
    kernels.attention(q, k, k, Spans(*[torch.arange(3)] * 4), 0.1, cap=50.0, sinks=q[0, :, 0]).sum().backward()
    kernels.norm(x, weight[0, 0], x[0], 1e-6, True).sum().backward()
    kernels.norm(x, weight[0, 0], None, 1e-6, False).sum().backward()
    kernels.row_sum(x)
    kernels.softmax(x, log=True)
    kernels.softmax(x.repeat(1, 600), log=True)
    for name in ("silu", "gelu", "softplus"):
        kernels.pointwise(x, name)
    kernels.linear(x.float(), weight[0].float())
    kernels.attention(q.float(), k.float(), k.float(), Spans(*[torch.arange(3)] * 4), 0.1).sum().backward()
    heads = recurrence.Heads(1, 2, 128, 128)
    states = recurrence.States(recurrence.Segments.whole(torch.tensor([0, 3])))
    qkv, taps, gate = randoms(torch.bfloat16, "cpu", (3, heads.channels), (heads.channels, 4), (3, 2))
    qkv = recurrence.convolve(qkv, taps, states).requires_grad_()
    recurrence.delta_rule(heads, states, qkv, gate, gate, gate[0], gate[0]).sum().backward()


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_all}[sys.argv[1]]()
