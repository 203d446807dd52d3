"""How much of a step is captured, within so many bytes for the step and for the folder."""

import bisect
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tim_plugin.data.rollouts import Rollouts

ANOMALIES = "anomalies"
# The most text that a token takes: an id, a mask, two log-probs, a version and half a turn. Then a row's other keys.
_SAMPLED_BYTES = 72
_PROMPT_BYTES = 24
_ROW_BYTES = 1024
_SIZE_BYTES = 7  # of its sampling set
# Routes are nearly all of a capture, so they go first: once the folder has taken this share of its budget.
_ROUTES_SHARE = 0.5
# Images go at the same time. Where rows have both, routes leave them this share of the room.
_IMAGES_SHARE = 0.5
_DIGEST_BYTES = 80  # in a row's list, and as the key of its file
# Past the folder's budget, the time between captures doubles with each further such share of it, up to a limit.
_DOUBLING_SHARE = 0.01
_MOST_DOUBLINGS = 10


class Share(NamedTuple):
    """The rows to write, and those of them that get their routes. `image_bytes` are left for their images."""

    rows: list[int]
    routed: list[int]
    image_bytes: float = 0


class Held(NamedTuple):
    """The bytes of a folder's captures, which share one budget."""

    steps: int
    anomalies: int


def held_bytes(folder: Path) -> Held:
    steps = sum(path.stat().st_size for path in folder.glob("step-*.jsonl*"))
    anomalies = sum(path.stat().st_size for path in folder.glob(f"{ANOMALIES}/*.jsonl*"))
    return Held(steps, anomalies)


def row_bytes(rollouts: Rollouts, row: int) -> int:
    """Returns the most that a row takes without its routes."""
    prompt = rollouts.prompt_lengths[row]
    if rollouts.load_kept_sizes:
        sizes = _SIZE_BYTES * len(rollouts.token_ids[row])
    else:
        sizes = 0
    if images := rollouts.images(row):
        sizes += _DIGEST_BYTES * len(images.digests)
    return _ROW_BYTES + sizes + _PROMPT_BYTES * prompt + _SAMPLED_BYTES * (len(rollouts.token_ids[row]) - prompt)


def fit(rollouts: Rollouts, rows: Sequence[int], budget: int | None, with_routes: bool = True) -> Share:
    """Returns as many of the first `rows` as fit, but at least one, and routes for as many of the first as then fit.

    No row is passed over for a shorter one, which would bias a sample.
    """
    tokens = [len(rollouts.token_ids[row]) for row in rows]
    sizes = [row_bytes(rollouts, row) for row in rows]
    count = len(rows) if budget is None else max(_fitting(sizes, budget), 1)
    routed = count if with_routes and rollouts.load_routes else 0
    room = math.inf if budget is None else budget - sum(sizes[:count])
    has_images = with_routes and any(map(rollouts.images, rows[:count]))
    route_sizes = [base64_bytes(n * rollouts.route_bytes) for n in tokens[:routed]]
    routed = _fitting(route_sizes, room * (1 - _IMAGES_SHARE) if has_images else room)
    return Share(list(rows[:count]), list(rows[:routed]), room - sum(route_sizes[:routed]) if has_images else 0)


def base64_bytes(size: int) -> int:
    return (size + 2) // 3 * 4


def thinning(held: int, budget: int | None) -> tuple[bool, int]:
    """Returns whether captures still have routes, and one in how many is written, for a folder of that many bytes."""
    if budget is None or held < budget:
        return budget is None or held < _ROUTES_SHARE * budget, 1
    return False, 2 ** min(1 + int((held / budget - 1) / _DOUBLING_SHARE), _MOST_DOUBLINGS)


def _fitting(sizes: Sequence[int], budget: float) -> int:
    return bisect.bisect_right(list(itertools.accumulate(sizes)), budget)
