"""Lets SGLang's plain attention serve a draft model and verify its chain of tokens, as the compiled one does."""

import copy

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend


def install(drafts):
    torch.cuda.synchronize = lambda *_: None  # an MTP model calls it as it takes the policy's head
    extend = TorchNativeAttnBackend.forward_extend

    def extend_or_verify(backend, q, k, v, layer, batch, *args, **kwargs):
        if batch.forward_mode.is_target_verify():
            batch, count = copy.copy(batch), batch.spec_info.draft_token_num
            batch.extend_prefix_lens, batch.extend_seq_lens = batch.seq_lens, torch.full_like(batch.seq_lens, count)
            batch.seq_lens = batch.seq_lens + count
        return extend(backend, q, k, v, layer, batch, *args, **kwargs)

    TorchNativeAttnBackend.forward_extend = extend_or_verify
    drafts.DraftBackendFactory.create_draft_extend_backend = lambda self: TorchNativeAttnBackend(
        self.draft_model_runner
    )
