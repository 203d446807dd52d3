"""What to turn on, from the k3 that `tim probe` measured with each fix."""

from collections.abc import Mapping

from tim_plugin.doctor.thresholds import ANY_MODEL_K3, NEEDS_NO_FIX_K3

# A fix is worth its cost if it cuts k3 by this much. Two rollouts of one model differ by nearly as much.
_WORTH = 1.3
_KEYS = {"sampling replay": "sampling_replay", "routing replay": "routing_replay", "FP32 head": "fp32_lm_head"}
_FLOAT16 = "float16 on both sides"


def advise(k3: Mapping[str, float], is_moe: bool) -> list[str]:
    """`k3` is keyed by the table's rows, where a + joins fixes. The last line is the overrides."""
    none = k3["none"]
    rows = {frozenset(name.removesuffix(", trainer only").split(" + ")): value for name, value in k3.items()}
    rows = {fixes: value for fixes, value in rows.items() if fixes <= _KEYS.keys()} | {frozenset(): none}
    # The fewest fixes that come near the best.
    enough = max(_WORTH * min(rows.values()), NEEDS_NO_FIX_K3)
    chosen = min((fixes for fixes in rows if rows[fixes] <= enough), key=lambda fixes: (len(fixes), rows[fixes]))
    left, measured = rows[chosen], frozenset().union(*rows)
    lines = [f"With {' and '.join(sorted(chosen))}, k3 falls from {none:.1e} to {left:.1e}."] if chosen else []
    if idle := sorted(measured - chosen):
        reason = f"k3 is only {left:.1e}" if left <= NEEDS_NO_FIX_K3 else f"less than {_WORTH:g} times is gained"
        lines.append(f"Not needed here: {', '.join(idle)}, since {reason}.")
    if is_moe and "routing replay" not in chosen:
        lines.append("Routes drift apart as a MoE trains, so turn routing replay on if tim/k3 rises.")
    if any(name.endswith("trainer only") for name in k3):
        lines.append("The server's head is not float32, so what that gains on both sides is not measured.")
    if left > NEEDS_NO_FIX_K3 and k3.get(_FLOAT16, left) * _WORTH < left:
        lines.append(f"float16 on both sides gives {k3[_FLOAT16]:.1e}, if the model trains in it.")
    if left > ANY_MODEL_K3:
        lines.append(f"{left:.1e} is more than rounding gives. Write a --capture, and run `tim doctor` on it.")
    return [*lines, f"Advised recipe: {_recipe(chosen, is_moe, corrects=left > NEEDS_NO_FIX_K3)}"]


def _recipe(fixes: frozenset[str], is_moe: bool, corrects: bool) -> str:
    named = {"FP32 head", *["routing replay"] * is_moe}
    if named <= fixes:
        recipe, fixes = "moe" if is_moe else "dense", fixes - named
    else:
        recipe = "tis" if corrects else "monitor"
    return " ".join([f"+tim={recipe}", *(f"++tim.{_KEYS[fix]}=true" for fix in sorted(fixes))])
