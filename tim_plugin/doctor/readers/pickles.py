"""Reads pickles and `torch.save` files as plain data. Nothing that a file names is imported or called.

`torch.load(weights_only=True)` refuses the TensorDicts and DataProtos that dumps hold. Here every class and function
becomes an inert record of its name and arguments, and tensors are views that are made on request.
"""

import io
import itertools
import mmap
import pickle
import struct
import warnings
import zipfile
from collections.abc import Sequence
from typing import IO, Any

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
_DTYPES = {str(dtype): dtype for dtype in _STORAGES.values()}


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
        """A storage, as a view of the file."""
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
    unpickler.archive, unpickler.folder = archive, names[0].removesuffix("/data.pkl")
    if isinstance(file, io.BytesIO):
        unpickler.data = memoryview(file.getvalue())
    else:
        unpickler.data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return unpickler.load()


def tensor(value: object) -> Any:
    """A tensor, or a list of them for a nested one. Anything else is returned as it is."""
    if not isinstance(value, Inert):
        return value
    if value.name == "_rebuild_from_type_v2":
        return tensor(value.args[0](*value.args[2]))
    if value.name == "_rebuild_tensor_v2":
        storage, offset, shape, strides = value.args[:4]
        return storage.as_strided(shape, strides, offset)
    if value.name == "_rebuild_njt":
        values, offsets = tensor(value.args[0]["values"]), tensor(value.args[0]["offsets"])
        return [values[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]
    if value.name == "_rebuild_nested_tensor":
        values, shapes, strides, offsets = map(tensor, value.args)
        return [
            values.as_strided(*part) for part in zip(shapes.tolist(), strides.tolist(), offsets.tolist(), strict=True)
        ]
    return value


def columns(tensordict: Inert, wanted: Sequence[str]) -> dict[str, object]:
    """Those of the `wanted` entries that a TensorDict has."""
    if tensordict.name != "_rebuild_tensordict_files_consolidated":
        entries = (tensordict.state or tensordict.args[1])["_tensordict"]
        return {name: tensor(entries[name]) for name in wanted if name in entries}
    leaves, data = tensordict.args[0]["leaves"], tensor(tensordict.args[1])

    def leaf(name: str) -> Tensor:
        dtype, shape, start, stop, padding = leaves[name]
        return data[start : stop - padding].view(_DTYPES[dtype]).view(shape)

    return {name: leaf(name) for name in wanted if name in leaves}
