"""Splits a trajectory whose turns were sampled with different settings, since a row has only one."""

import reprlib
from collections import defaultdict
from collections.abc import Iterator

from tim_plugin.doctor.readers.json_lines import Entry
from tim_plugin.errors import TimError

_SETTINGS = ("temperature", "top_p", "top_k")
# Each part holds all of the trajectory's ids.
_MOST_PARTS = 256


def by_settings(entry: Entry) -> Iterator[Entry]:
    """Yields a record for each setting in its `sampling`, with only those turns under its mask."""
    record, where, names = entry
    turns = record.get("sampling")
    mask = record.get("mask")
    if turns is None or not isinstance(mask, list):
        yield entry
        return
    spans = _spans(turns, len(mask), where)
    if len(spans) <= 1:
        yield entry
        return
    for settings, replies in spans.items():
        own_mask = [0] * len(mask)
        for reply in replies:
            own_mask[reply] = mask[reply]
        part = {**record, **dict(zip(_SETTINGS, settings, strict=True)), "mask": own_mask}
        yield part, f"{where}, from token {replies[0].start}", names


def _spans(turns: object, length: int, where: str) -> dict[tuple[object, ...], list[slice]]:
    spans = defaultdict(list)
    for turn in turns if isinstance(turns, list) else [turns]:
        fields = turn if isinstance(turn, dict) else {}
        start = fields.get("start")
        end = fields.get("end")
        settings = tuple(fields.get(name) for name in _SETTINGS)
        is_span = isinstance(start, int) and isinstance(end, int) and 0 <= start <= end <= length
        if not is_span or not all(isinstance(value, int | float | None) for value in settings):
            raise TimError(
                f"{where}: sampling has {reprlib.repr(turn)}; expected start and end within the {length} tokens, and "
                "numbers for temperature, top_p and top_k"
            )
        spans[settings].append(slice(start, end))
    if len(spans) > _MOST_PARTS:
        raise TimError(f"{where}: sampling has {len(spans)} different settings, and the limit is {_MOST_PARTS}")
    return spans
