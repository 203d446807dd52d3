"""The experiment's folder. Each result appears whole or not at all, so a stopped experiment can go on."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.collapse.grid import Run, Setting
from tim_plugin import TimError

Result = dict[str, Any]
GRID, VERL, PRETRAINED = "grid", "main_ppo", "pretrained"


class Store:
    def __init__(self, folder: Path, setting: Setting) -> None:
        self.folder, self.setting = folder.absolute(), setting
        path = self.folder / "setting.json"
        if not path.exists():
            _write(path, asdict(setting))
        stored = _read(path)
        if changed := [
            f"{key}={stored.get(key)}" for key, value in asdict(setting).items() if stored.get(key) != value
        ]:
            raise TimError(f"{folder} holds runs with {', '.join(changed)}. Choose another folder with --out")

    def start(self, run: Run) -> Path:
        """The starting model, which all arms of a seed share."""
        return self.folder / "models" / f"{run.model}.{run.seed}"

    def has(self, kind: str, run: Run) -> bool:
        return self._path(kind, run).exists()

    def save(self, kind: str, run: Run, result: Result) -> None:
        _write(self._path(kind, run), result)

    def results(self, kind: str, runs: list[Run]) -> dict[Run, Result]:
        """Of those that have finished."""
        return {run: _read(self._path(kind, run), "judged", "steps") for run in runs if self.has(kind, run)}

    def _path(self, kind: str, run: Run) -> Path:
        return self.folder / kind / f"{run.name}.json"


def _write(path: Path, content: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(content))
        partial.replace(path)
    except OSError as error:
        raise TimError(f"cannot write {path}: {error.strerror}") from None


def _read(path: Path, *keys: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or not content.keys() >= set(keys):
            raise ValueError("it is not what the experiment wrote")
    except (OSError, ValueError, RecursionError) as error:
        raise TimError(f"cannot read {path}: {error}. Delete it, and it will be made again") from None
    return content
