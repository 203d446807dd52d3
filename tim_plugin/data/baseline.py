"""The file of `tim probe --save`: a model's mismatch on an engine, and all that is needed to measure it again."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from tim_plugin.errors import TimError

MOST_BYTES = 256 << 20
MOST_SEQUENCES = 4096


class Baseline(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    format: Literal["tim-probe-baseline"]
    version: Literal[1]
    model: str
    # Of the embeddings, which tell a checkpoint wherever it is kept.
    digest: str
    engine: str
    temperature: float
    top_p: float
    top_k: int
    max_new_tokens: PositiveInt
    prompts: Annotated[
        list[Annotated[list[NonNegativeInt], Field(min_length=1)]], Field(min_length=1, max_length=MOST_SEQUENCES)
    ]
    # For each sequence, |trainer's log-prob - engine's| of each sampled token.
    gaps: Annotated[list[Annotated[list[float], Field(min_length=1)]], Field(min_length=1, max_length=MOST_SEQUENCES)]


def read_baseline(path: Path) -> Baseline:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise TimError(f"{path} is over {MOST_BYTES >> 20} MiB, too large for a baseline")
        return Baseline.model_validate_json(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise TimError(f"cannot read --baseline: {error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise TimError(f"{path} is not a file of `tim probe --save`, version 1: {where}: {first['msg']}") from None


def write_baseline(path: Path, baseline: Baseline) -> None:
    """An earlier file is replaced only by a whole one."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_text(baseline.model_dump_json(), "utf-8")
        partial.replace(path)
    except OSError as error:
        raise TimError(f"cannot write {path}: {error}") from error
