"""One trajectory as the doctor holds it, and the checks that every reader's records go through."""

import functools
import math
import reprlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from tim_plugin.data.capture import FORMAT, IMAGES_FORMAT
from tim_plugin.data.diagnoses import LiveDiagnosis
from tim_plugin.data.findings import Finding, Incident
from tim_plugin.data.image_check import ImageDifference
from tim_plugin.data.route_codec import decode_routes
from tim_plugin.data.run_info import RunInfo
from tim_plugin.errors import TimError
from tim_plugin.step.health import LOG_PROB_LIMIT

Array = NDArray[Any]
_Stored = TypeVar("_Stored")
MAX_TOKENS = 1 << 22
_GREEDY = 1e-5  # vLLM samples greedily below this temperature, and far below it the logits overflow
_VERIFIED = 0.99  # of the weights. Where more is unchecked, a fault may lie there

# Beyond any setting that is meant.
_HOTTEST = 1e3
_LEAST_TOP_P = 1e-9


# Within float32's range, and float64's exact integers.
_LARGEST_ADVANTAGE = 1e30
_LARGEST_WHOLE = 1e15


@dataclass(eq=False, slots=True)
class Row:
    """Arrays of one length, prompt included. `lag` is how many versions older than the trainer a token's weights are.

    `neighbours` are the ids of the rows before this one: those of its pack, or else of the file. `routes` are
    encoded, or are a function that reads them so from the file. `kept_sizes` are those of the sampling sets that the
    trainer replayed, where 0 is the whole vocabulary. `images` are digests, and `image_files` are their files in
    base64, if the capture holds them all. `image_data` has the files that this row's line brought.
    """

    where: str
    token_ids: Array
    mask: Array
    rollout: Array
    trainer: Array | None = None
    lag: Array | None = None
    info: RunInfo = RunInfo()  # noqa: RUF009
    step: int | None = None
    trainer_version: int | None = None
    kept_sizes: Array | None = None
    advantage: float = math.nan
    routes: str | Callable[[], str] | None = None
    routes_omitted: bool = False
    pack: str | None = None
    sync_fault: Finding | None = None
    sync_verified: float | None = None
    neighbours: tuple[Array, ...] = ()
    diagnosis: LiveDiagnosis | None = None
    incident: Incident | None = None
    record: str | None = None
    images: tuple[str, ...] = ()
    image_files: tuple[str, ...] = ()
    image_data: Mapping[str, str] | None = None
    image_options: Mapping[str, Any] = field(default_factory=dict)
    image_difference: ImageDifference | None = None

    def read_routes(self) -> Tensor | None:
        if not self.routes:
            return None
        return decode_routes(self.routes() if callable(self.routes) else self.routes)

    @property
    def is_replayed(self) -> bool:
        """Returns whether the trainer took the engine's routes, which a capture may have had no room for."""
        return bool(self.routes) or self.routes_omitted

    @property
    def is_verified(self) -> bool:
        """Returns whether the guard read the engine's weights after the last sync, and found them right."""
        return self.sync_fault is None and (self.sync_verified or 0) >= _VERIFIED

    @property
    def prompt_length(self) -> int:
        return int(self.mask.argmax())

    @property
    def step_key(self) -> int:
        """Returns its step, or -1 if it names none."""
        return -1 if self.step is None else self.step


def parse_row(record: Mapping[str, object], where: str, names: Mapping[str, str]) -> Row:
    """`record` has the keys of a capture line. `names` gives a key's name in the user's file, for errors."""
    try:
        return _parse(record, where)
    except _BadField as error:
        key, problem = error.args
        raise TimError(f"{where}: {names.get(key, key)}{problem}") from None


class _BadField(Exception):
    pass


def _parse(record: Mapping[str, object], where: str) -> Row:
    if record.get("format", FORMAT) not in (FORMAT, IMAGES_FORMAT):
        known = f"this release reads the numbers {FORMAT} and {IMAGES_FORMAT}"
        raise _BadField("format", f" is {reprlib.repr(record['format'])}; {known}")
    ids = _numbers(record, "token_ids", None)
    _require(ids, "token_ids", (ids >= 0) & (ids <= np.iinfo(np.int32).max) & (ids == np.floor(ids)), "a token id")
    flags = _numbers(record, "mask", len(ids))
    mask = flags == 1
    _require(flags, "mask", mask | (flags == 0), "0 or 1")
    row = Row(where, ids.astype(np.int32), mask, _log_probs(record, "rollout_log_probs", mask))
    if record.get("trainer_log_probs") is not None:
        row.trainer = _log_probs(record, "trainer_log_probs", mask)
    row.step = _whole(record, "step")
    row.trainer_version = _whole(record, "trainer_version")
    row.info = _run_info(record)
    if record.get("kept_sizes") is not None:
        sizes = _numbers(record, "kept_sizes", len(ids))
        _require(sizes, "kept_sizes", (sizes >= 0) & (sizes <= np.iinfo(np.int32).max), "a number of tokens")
        row.kept_sizes = sizes.astype(np.int32)
    advantage = record.get("advantage")
    if not isinstance(advantage, int | float | None) or advantage in (math.inf, -math.inf):
        raise _BadField("advantage", f" is {reprlib.repr(advantage)}; expected one finite number, or null")
    if advantage is not None and abs(advantage) < _LARGEST_ADVANTAGE:
        row.advantage = advantage
    if record.get("weight_versions") is not None:
        versions = _numbers(record, "weight_versions", len(ids))
        _require(versions, "weight_versions", ~(np.abs(versions) > _LARGEST_WHOLE), "a version")
        if row.trainer_version is None and row.step is not None:
            row.trainer_version = row.step - 1
        if row.trainer_version is not None:
            row.lag = np.fmax(row.trainer_version - versions, 0)  # an unknown version counts as current
    routes = record.get("routes")
    row.routes = routes if callable(routes) else _text(record, "routes")
    row.routes_omitted = record.get("routes_omitted") is True
    row.record = _text(record, "record")
    row.sync_verified = _number(record, "sync_verified", 0, 1)
    row.pack = None if record.get("pack") is None else str(record["pack"])
    if (fault := record.get("sync_fault")) is not None:
        if not isinstance(fault, dict) or not all(isinstance(fault.get(k), str) for k in ("cause", "evidence", "fix")):
            raise _BadField("sync_fault", f" is {reprlib.repr(fault)}; expected cause, evidence and fix as text")
        row.sync_fault = Finding(fault["cause"], "engine", 1, fault["evidence"], fault["fix"], "proof")
    if record.get("diagnosis") is not None:
        row.diagnosis = _stored(LiveDiagnosis, "diagnosis", _with_bases(record["diagnosis"]))
    if record.get("incident") is not None:
        row.incident = _stored(Incident, "incident", record["incident"])
    if record.get("format") == IMAGES_FORMAT:  # in other files, these may be a user's own keys
        _read_images(record, row)
    return row


def _read_images(record: Mapping[str, object], row: Row) -> None:
    row.images = tuple(_stored(list[str], "images", record.get("images") or []))
    row.image_data = _stored(dict[str, str], "image_data", record.get("image_data") or {})
    row.image_options = _stored(dict[str, Any], "image_options", record.get("image_options") or {})
    if record.get("image_difference") is not None:
        row.image_difference = _stored(ImageDifference, "image_difference", record["image_difference"])


def _run_info(record: Mapping[str, object]) -> RunInfo:
    temperature = _number(record, "temperature", 0, _HOTTEST)
    return RunInfo(
        temperature=0 if temperature and temperature < _GREEDY else temperature,
        top_p=_number(record, "top_p", _LEAST_TOP_P, 1) or 1.0,
        top_k=_whole(record, "top_k") or 0,
        max_lag=_whole(record, "max_lag"),
        quantization=_text(record, "quantization"),
        fp32_lm_head=record.get("fp32_lm_head") is True,
        matched_quantization=_text(record, "matched_quantization"),
        kv_cache_dtype=_text(record, "kv_cache_dtype"),
        engine_dtype=_text(record, "engine_dtype"),
        trainer_dtype=_text(record, "trainer_dtype"),
        sampling_replay=record.get("sampling_replay") is True,
    )


def _with_bases(diagnosis: object) -> object:
    """A stored finding that has no `basis` says only whether the live run `tested` it."""
    if not isinstance(diagnosis, dict) or not isinstance(diagnosis.get("findings"), list):
        return diagnosis
    findings = [
        {"basis": "live"} | finding if isinstance(finding, dict) and finding.get("tested") else finding
        for finding in diagnosis["findings"]
    ]
    return diagnosis | {"findings": findings}


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def _stored(kind: type[_Stored], key: str, given: object) -> _Stored:
    try:
        return _adapter(kind).validate_python(given)
    except ValidationError as error:
        problem = error.errors()[0]
        path = "".join(f".{part}" for part in problem["loc"])
        raise _BadField(key, f"{path} is {reprlib.repr(problem['input'])}: {problem['msg']}") from None


def _numbers(record: Mapping[str, object], key: str, length: int | None) -> Array:
    """Returns float64, with NaN for null."""
    given = record.get(key)
    if given is None:
        raise _BadField(key, " is missing")
    if not isinstance(given, list | np.ndarray):
        raise _BadField(key, f" is {reprlib.repr(given)}; expected a list with one entry for each token")
    if len(given) > MAX_TOKENS:
        raise _BadField(key, f" has {len(given)} entries, and the limit is {MAX_TOKENS}")
    if length is not None and len(given) != length:
        raise _BadField(key, f" has {len(given)} entries for {length} token ids")
    try:
        if isinstance(given, list):
            return np.fromiter(given, np.float64)
        return given.astype(np.float64).reshape(len(given))
    except (TypeError, ValueError, OverflowError):
        index = next(
            i
            for i, v in enumerate(given)
            if not (v is None or (isinstance(v, int | float) and abs(v) <= sys.float_info.max))
        )
        raise _BadField(key, f"[{index}] is {reprlib.repr(given[index])}; expected a number") from None


def _require(values: Array, key: str, good: Array, expected: str) -> None:
    if not good.all():
        index = int(good.argmin())
        found = "null or NaN" if np.isnan(values[index]) else f"{values[index]:g}"
        raise _BadField(key, f"[{index}] is {found}; expected {expected}")


def _log_probs(record: Mapping[str, object], key: str, mask: Array) -> Array:
    values = _numbers(record, key, len(mask))
    positive = mask & (values > LOG_PROB_LIMIT) & (values < np.inf)
    _require(values, key, ~positive, "a log-prob, at most 0. Check that these are not probabilities or logits")
    return values


def _number(record: Mapping[str, object], key: str, lowest: float, highest: float) -> float | None:
    value = record.get(key)
    if value is not None and not (isinstance(value, int | float) and lowest <= value <= highest):
        raise _BadField(key, f" is {reprlib.repr(value)}; expected a number from {lowest:g} to {highest:g}")
    return value


def _whole(record: Mapping[str, object], key: str) -> int | None:
    value = _number(record, key, -1, _LARGEST_WHOLE)
    if value is not None and value % 1:
        raise _BadField(key, f" is {value}; expected a whole number")
    return None if value is None else int(value)


def _text(record: Mapping[str, object], key: str) -> str | None:
    value = record.get(key)
    if value is not None and not isinstance(value, str):
        raise _BadField(key, f" is {reprlib.repr(value)}; expected text")
    return value
