"""What the check of each row's images has proved."""

from collections.abc import Sequence

from tim_plugin.data.findings import Finding, Side
from tim_plugin.data.image_check import ImageDifference
from tim_plugin.doctor.causes import all_causes

_NAMED_ROWS = 3


def image_proofs(differences: Sequence[tuple[str, ImageDifference]]) -> list[Finding]:
    """Returns one for each kind of difference and side. Each difference comes with the name of its row."""
    groups: dict[tuple[str, Side], list[tuple[str, ImageDifference]]] = {}
    for name, difference in differences:
        groups.setdefault((difference.kind, difference.side), []).append((name, difference))
    findings = []
    for (kind, side), rows in groups.items():
        name, first = rows[0]
        evidence = f"In {name}, {first.what}."
        if others := [name for name, _ in rows[1:]]:
            evidence += f" Likewise in {name_rows(others)}."
        if side != "unknown":
            evidence += f" The fault is on the {side}'s side."
        fixes = all_causes()[kind].image_fixes
        fix = fixes.get(side) or " ".join(dict.fromkeys(fixes.values()))
        findings.append(Finding(kind, side, len(rows) / len(differences), evidence, fix, "proof"))
    return findings


def name_rows(names: Sequence[str]) -> str:
    rest = len(names) - _NAMED_ROWS
    return "; ".join(names[:_NAMED_ROWS]) + (f"; and {rest} more" if rest > 0 else "")
