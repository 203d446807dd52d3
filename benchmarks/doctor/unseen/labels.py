"""What `plant` leaves beside each capture for `score`: the right answer, and the checkpoints to pass."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

CAPTURE = "capture.jsonl"
LABEL = "label.json"
ANSWER = "answer.json"


@dataclass(frozen=True)
class Label:
    """`side` departs from the checkpoint and the recorded settings, and is None for a healthy control.

    Any of `causes` is a right answer.
    """

    report: str
    side: str | None
    causes: list[str]
    model: str
    earlier: list[str]

    def save(self, folder: Path) -> None:
        (folder / LABEL).write_text(json.dumps(asdict(self), indent=2))

    @classmethod
    def load(cls, folder: Path) -> "Label":
        return cls(**json.loads((folder / LABEL).read_text()))


def select(names: Collection[str], only: Sequence[str]) -> list[str]:
    if unknown := sorted(set(only) - set(names)):
        raise SystemExit(f"--only: there is no case {', '.join(unknown)}")
    return [name for name in names if not only or name in only]
