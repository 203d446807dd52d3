"""Loads the modules that register users' corrections and losses."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from tim_plugin.errors import TimError

ENTRY_POINT_GROUP = "tim_plugin.plugins"


def load_plugins(plugins: Iterable[str] = ()) -> None:
    """Import every installed plugin, then the given modules and .py files, each once in a process."""
    _load_installed()
    for plugin in plugins:
        import_plugin(plugin, "tim.plugins entry")


def import_plugin(plugin: str, key: str) -> ModuleType:
    """Returns a module or a .py file, named in the config under `key`."""
    with _loading(f"{key} {plugin!r}"):
        if plugin.endswith(".py"):
            return _import_file(Path(plugin).expanduser().resolve())
        return importlib.import_module(plugin)


def load_function(reference: str | None, key: str, parameters: Sequence[str]) -> Callable[..., Any]:
    """Returns the function that `reference` names as FILE.py:NAME or MODULE:NAME, if it can take these `parameters`."""
    module, _, name = (reference or "").rpartition(":")
    if not module:
        raise TimError(f"{key} is {reference!r}. Name your function: ++{key}=FILE.py:NAME")
    function: Any = getattr(import_plugin(module, key), name, None)
    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError):
        raise TimError(f"{key}: {module} has no function `{name}({', '.join(parameters)})`") from None
    return function


@functools.cache
def _load_installed() -> None:
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        with _loading(f"the installed plugin {entry_point.name!r} ({entry_point.value})"):
            entry_point.load()


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TimError(
            f"{what} failed to load on {socket.gethostname()}: {type(error).__name__}: {error}. "
            "Repair or remove it; it has to load on every node."
        ) from error


def _import_file(path: Path) -> ModuleType:
    # Named after the whole path, so that a file called json.py shadows nothing.
    name = f"tim_file_{hashlib.sha256(bytes(path)).hexdigest()[:8]}_{path.stem.replace('.', '_')}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
