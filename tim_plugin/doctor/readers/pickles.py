"""Reads pickles and `torch.save` files as plain data. Nothing that a file names is imported or called.

`torch.load(weights_only=True)` refuses the TensorDicts and DataProtos that dumps hold. Here every class and function
becomes an inert record of its name and arguments, and tensors are views that are made on request.
"""

import io
import itertools
import mmap
import pickle
import pickletools
import re
import struct
import warnings
import zipfile
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field that follow it
DTYPES = {str(dtype): dtype for dtype in _STORAGES.values()}
_NUMPY_NUMBER = re.compile(r"[biuf][1248]")
# A dump names its kind in its first keys. A zip file's first header takes up to about 400 of these bytes.
_HEAD_BYTES = 2048
_FIRST_LITERALS = 16
_LITERAL = re.compile(r"GLOBAL|(SHORT_)?BINUNICODE|BININT\d?|LONG1")


class Inert:
    """What the pickle would have built by calling `name` with `args`, and then giving it `state`."""

    name = ""
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: object, **_: object) -> "Inert":
        made = super().__new__(cls)
        made.args = args
        return made

    def __setstate__(self, state: object) -> None:
        self.state = state

    def _ignore(self, *_: object) -> None:
        """Subclasses of dict and list are filled through these."""

    __setitem__ = append = extend = _ignore


class _Unpickler(pickle.Unpickler):
    archive: zipfile.ZipFile
    folder: str
    data: memoryview

    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"name": name})

    def persistent_load(self, key: Any) -> Tensor | None:
        """Returns a storage, as a view of the file."""
        dtype = _STORAGES.get(key[1].name.removesuffix("Storage"))
        entry = self.archive.getinfo(f"{self.folder}/data/{key[2]}")
        if dtype is None:
            return None
        if not entry.file_size:
            return torch.empty(0, dtype=dtype)
        start = entry.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(self.data, entry.header_offset))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the buffer is read-only
            return torch.frombuffer(self.data[start : start + entry.file_size], dtype=dtype)


def is_pickle(file: io.BufferedReader) -> bool:
    return file.peek(2).startswith((b"PK", b"\x80"))


def first_literals(file: IO[bytes]) -> list[str | int]:
    """Returns the first strings, integers and names of classes in a pickle, which is not run.

    Raises ValueError if damaged.
    """
    head = file.read(_HEAD_BYTES)
    start = 0
    if head.startswith(b"PK") and len(head) >= _ZIP_HEADER.size:  # torch.save writes the pickle first
        start = _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(head))
    if not head.startswith(pickle.PROTO, start):
        raise ValueError("no pickle starts here")
    stream = io.BytesIO(head[start:])
    literals: list[Any] = []
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            if _LITERAL.fullmatch(opcode.name):
                literals.append(str(argument).split()[-1] if opcode.name == "GLOBAL" else argument)
            if len(literals) == _FIRST_LITERALS:
                break
    except ValueError:
        only_head_ended = len(head) == _HEAD_BYTES and not stream.read(1)
        if not only_head_ended:
            raise
    return literals


def load(file: IO[bytes]) -> Any:
    is_archive = file.read(2) == b"PK"
    file.seek(0)
    if not is_archive:
        return _Unpickler(file).load()
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    if not names or any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
        raise ValueError("torch.save did not write this zip file; unpack it first")
    unpickler = _Unpickler(archive.open(names[0]))
    unpickler.archive = archive
    unpickler.folder = names[0].removesuffix("/data.pkl")
    if isinstance(file, io.BytesIO):
        unpickler.data = memoryview(file.getvalue())
    else:
        unpickler.data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return unpickler.load()


def tensor(value: object) -> Any:
    """Returns a tensor, a list of them for a nested one, or a numpy array of numbers.

    Anything else is returned as it is.
    """
    if not isinstance(value, Inert):
        return value
    if value.name == "_reconstruct":
        _, shape, dtype, is_fortran, data = value.state
        return _array(value, data, dtype, shape, "F" if is_fortran else "C")
    if value.name == "_frombuffer":
        return _array(value, *value.args[:4])
    if value.name == "scalar":
        return _array(value, value.args[1], value.args[0], (), "C")
    if value.name == "_rebuild_from_type_v2":
        return tensor(value.args[0](*value.args[2]))
    if value.name == "_rebuild_tensor_v2":
        storage, offset, shape, strides = value.args[:4]
        return storage.as_strided(shape, strides, offset)
    if value.name == "_rebuild_njt":
        return _jagged(tensor(value.args[0]["values"]), tensor(value.args[0]["offsets"]))
    if value.name == "_rebuild_nested_tensor":
        values, shapes, strides, offsets = map(tensor, value.args)
        return [
            values.as_strided(*part) for part in zip(shapes.tolist(), strides.tolist(), offsets.tolist(), strict=True)
        ]
    return value


def _jagged(values: Tensor, offsets: Tensor) -> list[Tensor]:
    return [values[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]


def _array(value: Inert, data: object, dtype: Inert, shape: tuple[int, ...], order: Any) -> object:
    if not _NUMPY_NUMBER.fullmatch(dtype.args[0]):
        return value
    byte_order = ">" if dtype.state[1] == ">" else "<"
    return np.frombuffer(as_bytes(data), byte_order + dtype.args[0]).reshape(shape, order=order)


def plain(value: object) -> Any:
    """Returns Python's own numbers and lists in place of torch's and numpy's. Any other object becomes None."""
    value = tensor(value)
    if isinstance(value, Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, Inert) else value


def as_bytes(value: object) -> bytes:
    """Protocol 2, which `torch.save` uses, has no bytes. It writes a call that would make them from Latin-1 text."""
    if isinstance(value, Inert) and value.name in ("encode", "bytes"):
        return value.args[0].encode("latin-1") if value.args else b""
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"expected bytes, and found {type(value).__name__}")
    return bytes(value)


def columns(tensordict: Inert, wanted: Sequence[str]) -> dict[str, object]:
    """Returns those of the `wanted` entries that a TensorDict has."""
    if tensordict.name != "_rebuild_tensordict_files_consolidated":
        entries = (tensordict.state or tensordict.args[1])["_tensordict"]
        return {name: tensor(entries[name]) for name in wanted if name in entries}
    leaves = tensordict.args[0]["leaves"]
    data = tensor(tensordict.args[1])

    def leaf(name: str) -> Tensor:
        dtype, shape, start, stop, padding = leaves[name]
        return data[start : stop - padding].view(DTYPES[dtype]).view(shape)

    found: dict[str, object] = {name: leaf(name) for name in wanted if name in leaves}
    for name in wanted:
        if f"<NJT_VALUES>{name}" in leaves:
            found[name] = _jagged(leaf(f"<NJT_VALUES>{name}"), leaf(f"<NJT_OFFSETS>{name}"))
    return found
