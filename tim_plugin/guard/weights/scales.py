"""Finds scales that no quantiser gives, whatever its scheme."""

from collections.abc import Iterator, Sequence

from tim_plugin.guard.weights.entries import Entry, Mark
from tim_plugin.guard.weights.faults import Fault, Kind
from tim_plugin.guard.weights.layouts import Outcome
from tim_plugin.guard.weights.names import TOWER, is_scale, scaled_weights
from tim_plugin.guard.weights.sharded import ShardedParam


def codes_and_scales(params: Sequence[ShardedParam]) -> Iterator[tuple[ShardedParam, ShardedParam]]:
    """Yields each quantised weight with its scales, where some rank holds both."""
    by_rank = {(param.name, rank): param for param in params for rank in param.shards if _holds_codes(param)}
    if not by_rank:
        return
    for scales in params:
        if is_scale(scales.name):
            keys = [(name, rank) for name in scaled_weights(scales.name) for rank in scales.shards]
            partners = {id(codes): codes for key in keys if (codes := by_rank.get(key))}
            yield from ((codes, scales) for codes in partners.values())


def invalid_scales(params: Sequence[ShardedParam]) -> list[Fault]:
    faults = []
    for codes, scales in codes_and_scales(params):
        if scales.outcome == Outcome.EQUAL or (TOWER.search(codes.name) and not codes.parts):
            continue
        shared = [rank for rank in scales.shards if rank in codes.shards]
        if ranks := [rank for rank in shared if _is_invalid(scales.shards[rank], codes.shards[rank])]:
            faults.append(Fault(Kind.INVALID_SCALE, scales.name, tuple(ranks)))
    return faults


def _holds_codes(param: ShardedParam) -> bool:
    dtype = param.first.torch_dtype
    return param.first.size > 0 and (dtype.itemsize == 1 or not dtype.is_floating_point)


def _is_invalid(scales: Entry, codes: Entry) -> bool:
    """Codes that are all zero may have any scale. A loader starts FP8's scales at the lowest float."""
    is_used = codes.own.total != 0
    if not scales.size or not is_used.any() or scales.torch_dtype.itemsize == 1:
        return False
    is_unloaded = Mark.NEGATIVE in scales.marks and codes.torch_dtype.is_floating_point
    if is_used.all() and (Mark.NAN in scales.marks or is_unloaded):
        return True
    is_zero = scales.own.total == 0
    return bool((is_zero & is_used).any() if is_zero.shape == is_used.shape else is_zero.all())
