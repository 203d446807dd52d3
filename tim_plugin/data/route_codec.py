"""Routes as text: the base64 forms of vLLM, SGLang and capture files. Nothing is unpickled."""

import ast
import base64
import math
import struct
from typing import Any

import torch
from torch import Tensor

from tim_plugin.data.routes import RouteLayout
from tim_plugin.errors import TimError

# .npy is read and written here so that the package needs no numpy.
_MAGIC = b"\x93NUMPY"
_DTYPES = {
    "|i1": torch.int8,
    "|u1": torch.uint8,
    "<i2": torch.int16,
    "<u2": torch.uint16,
    "<i4": torch.int32,
    "<u4": torch.uint32,
    "<i8": torch.int64,
}


def encode_routes(routes: Tensor) -> str:
    """[tokens, MoE layers, top-k] as a base64 .npy file, for a capture."""
    descr = next((descr for descr, dtype in _DTYPES.items() if dtype == routes.dtype), None)
    if descr is None:
        raise TimError(f"routes are {routes.dtype}; expected integer expert ids")
    header = repr({"descr": descr, "fortran_order": False, "shape": tuple(routes.shape)}).encode()
    header += b" " * (-(len(header) + 11) % 64) + b"\n"
    data = bytearray(routes.numel() * routes.element_size())
    if data:
        torch.frombuffer(data, dtype=routes.dtype).copy_(routes.flatten())
    return base64.b64encode(_MAGIC + b"\x01\x00" + struct.pack("<H", len(header)) + header + data).decode()


def decode_routes(text: str) -> Tensor:
    """A base64 .npy file, as vLLM and captures hold it. Pass the result through `validate_routes`."""
    data = _from_base64(text)
    try:
        if not data.startswith(_MAGIC):
            raise ValueError("the .npy signature is missing; SGLang's routes need decode_sglang_routes")
        start = 10 if data[6] == 1 else 12
        end = start + int.from_bytes(data[8:start], "little")
        header = ast.literal_eval(data[start : min(end, 4096)].decode())
        if header["descr"] not in _DTYPES:
            raise ValueError(f"the type is {header['descr']!r}, not a little-endian integer")
        dtype, shape = _DTYPES[header["descr"]], header["shape"]
        if len(shape) != 3 or min(shape) < 0 or math.prod(shape) * dtype.itemsize != len(data) - end:
            raise ValueError(f"{len(data) - end} bytes come with the shape {shape}")
        values = _from_bytes(data[end:], dtype)
        return values.view(shape[::-1]).permute(2, 1, 0) if header["fortran_order"] else values.view(shape)
    except (ValueError, SyntaxError, LookupError, TypeError, RuntimeError) as error:
        raise TimError(f"routes are not a .npy array of [tokens, layers, top-k]: {error}") from error


def decode_sglang_routes(text: str, layout: RouteLayout, rows: int) -> Tensor:
    """SGLang's bare int32 values as [rows, layers, top-k]. Pass the result through `validate_routes`.

    `rows` is the number of tokens less one, less any `routed_experts_start_len`. The values carry no shape, so
    a wrong count is the only sign of a wrong layout.
    """
    data = _from_base64(text)
    for layers in (layout.layers, len(layout.moe_layers)):
        if len(data) == rows * layers * layout.top_k * 4:
            return _from_bytes(data, torch.int32).view(rows, layers, layout.top_k)
    raise TimError(
        f"SGLang sent {len(data)} bytes of routes; expected int32 [{rows}, {layout.layers}, {layout.top_k}]. "
        "Check that it serves this model, and routed_experts_start_len"
    )


def _from_base64(text: Any) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (ValueError, TypeError) as error:
        raise TimError(f"routes are not base64 text: {error}") from error


def _from_bytes(data: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
