"""Stands in for the two things on SGLang's CPU path that still need CUDA: pinned memory, and sharing tensors."""

import pickle
from unittest.mock import patch

import torch
from sglang.srt.utils import common


def install(capturer):
    # veRL's weights travel as CUDA IPC handles. A plain pickler puts the values into the same messages instead.
    common.ForkingPickler = pickle.Pickler
    allocate, zeros = capturer.BaseHostCache.__init__, torch.zeros

    def allocate_unpinned(*args, **kwargs):
        with patch("torch.zeros", lambda *size, pin_memory, **options: zeros(*size, **options)):
            allocate(*args, **kwargs)

    capturer.BaseHostCache.__init__ = allocate_unpinned
