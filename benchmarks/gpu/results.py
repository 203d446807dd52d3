"""The result file. It is rewritten at every entry, so a part that is killed leaves what it had found."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


@contextmanager
def editing(path: Path) -> Iterator[dict[str, Any]]:
    results = read(path)
    yield results
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)
