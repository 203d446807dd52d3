"""How the built-in engine's decoding and exact mode's backward pass grow, counted on small models."""

from benchmarks.cost.workload import Growth
from tests.fixtures.counted_passes import decoding, exact_backward

_SHORT_ROWS, _SHORT, _LONG = 63, 40, 400


def growth() -> list[Growth]:
    short = [_SHORT] * _SHORT_ROWS
    moved = [decoding([longest, *short]).moved / 1e6 for longest in (_LONG, 10 * _LONG)]
    by_experts = [exact_backward(experts, [70, 90]).calls.total() for experts in (16, 160)]
    by_lengths = [exact_backward(16, range(70, 70 + rows)).calls.total() for rows in (4, 40)]
    return [
        Growth("built-in engine, a stock decoding step", f"tokens in 1 row of {_SHORT_ROWS + 1}", "MB moved", *moved),
        Growth("exact backward pass", "experts", "calls", *by_experts),
        Growth("exact backward pass", "distinct lengths", "calls", *by_lengths),
    ]
