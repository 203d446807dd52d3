"""Checks the Triton kernels without a GPU: `interpret` runs them on a simulated one, and `compile` builds them."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.gpu.accuracy import randoms
from benchmarks.gpu.parts import odd_sizes
from tim_plugin.exact import kernels, recurrence
from tim_plugin.exact.backends import cuda
from tim_plugin.exact.spans import Spans

TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64", int: "i32", float: "fp32"}
PRODUCTS = ("matmul", "attention", "outer", "queries", "keys")
# What a block may use, in KiB.
SHARED_MEMORY = {80: 163, 90: 227}


def interpret():
    from tests.align.models import tiny
    from tim_plugin import generate, make_exact, score

    for check in odd_sizes.CHECKS:  # the interpreter works in numpy, which has no bf16
        if check is not odd_sizes.check_delta_rule:
            check(torch.float32, "cuda")
    recurrence._ANCHOR_TOKENS = 8  # the interpreter is slow with each token
    odd_sizes.check_delta_rule(torch.float32, "cuda", (5, 1, 12))
    odd_sizes.check_linear(torch.float16, "cuda")
    odd_sizes.check_attention(torch.float16, "cuda", [(9, 64, 64)])
    hybrid = tiny("qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    for model in (tiny(num_hidden_layers=1, num_attention_heads=4, norm_topk_prob=True), hybrid):
        make_exact(model.cuda())
        trajectories = generate(model, [[5, 6, 7, 8, 9], [4]], 3)
        for trajectory, scores in zip(trajectories, score(model, trajectories), strict=True):
            assert scores.tolist() == trajectory.rollout_log_probs
    print("interpreted")


def compile_all():
    built = set()

    def build(kernel, grid, *arguments, **constants):
        """With the arguments of the real launch, specialised as Triton would."""
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
        signature, aligned = {}, {}
        for index, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
            if value is None:
                constants[name] = None
                continue
            signature[name] = TYPES[getattr(value, "dtype", type(value))]
            divisible = torch.is_tensor(value) or (type(value) is int and value % 16 == 0)
            if divisible and name not in kernel.do_not_specialize:
                aligned[index,] = [["tt.divisibility", 16]]
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
        for capability, limit in SHARED_MEMORY.items():
            binary = triton.compile(source, GPUTarget("cuda", capability, 32), options)
            assert binary.asm["cubin"] and binary.metadata.shared <= limit * 1024
            assert "atom." not in binary.asm["ptx"] and "tf32" not in binary.asm["ptx"]
            if kernel.__name__ in PRODUCTS and arguments[0].dtype == torch.bfloat16:
                assert "mma" in binary.asm["ptx"]  # tensor cores
        built.add(kernel.__name__)

    kernels.BACKENDS["cpu"] = kernels.BACKENDS["cuda"]
    cuda.launch = build
    x, weight, q, k = randoms(torch.bfloat16, "cpu", (3, 256), (4, 256, 256), (3, 8, 128), (3, 2, 128))
    kernels.linear(x, weight[0].T, x[0], dtype=torch.float32)
    kernels.linear(x, weight.requires_grad_(), offsets=torch.tensor([0, 1, 1, 2, 3])).sum().backward()
    kernels.attention(q.requires_grad_(), k, k, Spans(*[torch.arange(3)] * 4), 0.1).sum().backward()
    kernels.linear(x, weight, weight[:, 0], offsets=torch.tensor([0, 1, 1, 2, 3]))
    kernels.attention(q, k, k, Spans(*[torch.arange(3)] * 4), 0.1, cap=50.0, sinks=q[0, :, 0]).sum().backward()
    kernels.norm(x, x[0], x[0], 1e-6, True)
    kernels.norm(x, x[0], None, 1e-6, False)
    kernels.row_sum(x)
    kernels.softmax(x, log=True)
    for name in ("silu", "gelu", "softplus"):
        kernels.pointwise(x, name)
    kernels.linear(x.float(), weight[0].float())
    kernels.attention(q.float(), k.float(), k.float(), Spans(*[torch.arange(3)] * 4), 0.1).sum().backward()
    heads = recurrence.Heads(1, 2, 128, 128)
    states = recurrence.States(recurrence.Segments.whole(torch.tensor([0, 3])))
    qkv, taps, gate = randoms(torch.bfloat16, "cpu", (3, heads.channels), (heads.channels, 4), (3, 2))
    qkv = recurrence.convolve(qkv, taps, states).requires_grad_()
    recurrence.delta_rule(heads, states, qkv, gate, gate, gate[0], gate[0]).sum().backward()
    print("compiled", *sorted(built))


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_all}[sys.argv[1]]()
