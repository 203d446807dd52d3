"""Lets PyPI's torchvision, which SGLang imports, load beside a CPU torch, where its compiled operators do not."""

import torch


def install(extension):
    if not extension._has_ops():
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
