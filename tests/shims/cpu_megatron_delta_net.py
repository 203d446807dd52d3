"""Plain torch for the linear-attention kernels that Qwen3.5 runs on."""

import torch
from torch.nn.functional import conv1d, silu


def install(delta_net):
    delta_net.HAVE_FLA = True
    delta_net.chunk_gated_delta_rule = delta_net.torch_chunk_gated_delta_rule
    delta_net.l2norm = lambda x: x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)
    delta_net.causal_conv1d = _causal_conv1d


def _causal_conv1d(x, weight, bias, activation, cu_seqlens=None, **_):
    assert activation in ("silu", "swish") and cu_seqlens is None
    channels, width = weight.shape
    output = conv1d(x.transpose(1, 2), weight[:, None], bias, padding=width - 1, groups=channels)
    return silu(output[..., : x.shape[1]]).transpose(1, 2), None
