"""Routes as text: the base64 forms of vLLM, SGLang and capture files. Nothing is unpickled."""

import base64
import io

import numpy as np
import torch
from torch import Tensor

from tim_plugin.data.routes import RouteLayout
from tim_plugin.errors import TimError


def encode_routes(routes: Tensor) -> str:
    """Returns [tokens, MoE layers, top-k] as a base64 .npy file, for a capture."""
    if routes.is_floating_point():
        raise TimError(f"routes are {routes.dtype}; expected integer expert ids")
    np.save(file := io.BytesIO(), routes.cpu().contiguous().numpy(), allow_pickle=False)
    return base64.b64encode(file.getvalue()).decode()


def decode_routes(text: str) -> Tensor:
    """Returns a base64 .npy file, as vLLM and captures hold it. Pass the result through `validate_routes`."""
    file = io.BytesIO(_from_base64(text))
    try:
        routes = np.lib.format.read_array(file, allow_pickle=False)
        if routes.dtype.kind not in "iu" or routes.ndim != 3 or file.read(1):
            raise ValueError(f"found {routes.dtype} shaped {routes.shape}, or bytes after it")
        return torch.from_numpy(routes)
    except Exception as error:  # a damaged header raises whatever Python's parser or the allocator does
        raise TimError(f"routes are not a .npy array of integers, [tokens, layers, top-k]: {error}") from error


def decode_sglang_routes(text: str, layout: RouteLayout, rows: int) -> Tensor:
    """Returns SGLang's bare int32 values as [rows, layers, top-k]. Pass the result through `validate_routes`.

    `rows` is the number of tokens less one, less any `routed_experts_start_len`. The values carry no shape, so
    a wrong count is the only sign of a wrong layout.
    """
    data = _from_base64(text)
    for layers in (layout.layers, len(layout.moe_layers)):
        if len(data) == rows * layers * layout.top_k * 4:
            return torch.tensor(np.frombuffer(data, np.int32)).view(rows, layers, layout.top_k)
    raise TimError(
        f"SGLang sent {len(data)} bytes of routes; expected int32 [{rows}, {layout.layers}, {layout.top_k}]. "
        "Check that it serves this model, and routed_experts_start_len"
    )


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (ValueError, TypeError) as error:
        raise TimError(f"routes are not base64 text: {error}") from error
