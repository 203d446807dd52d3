"""What `auto` would gain, from the k3 that `tim probe` measured with each fix."""

from collections.abc import Mapping

from tim_plugin.doctor.thresholds import ANY_MODEL_K3, NEEDS_NO_FIX_K3

# A fix has helped if it cuts k3 by this much. Two rollouts of one model differ by nearly as much.
_WORTH = 1.3
# Those that `auto` turns on wherever they apply, which is where the probe measures them.
_AUTO_FIXES = {"sampling replay", "routing replay", "FP32 head"}
_FLOAT16 = "float16 on both sides"


def advise(k3: Mapping[str, float], is_moe: bool) -> list[str]:
    """`k3` is keyed by the table's rows, where a + joins fixes. The last line is the override."""
    none = k3["none"]
    rows = {frozenset(name.removesuffix(", trainer only").split(" + ")): value for name, value in k3.items()}
    fixes = max((fixes for fixes in rows if fixes <= _AUTO_FIXES), key=len)
    left = rows[fixes]
    if left * _WORTH < none:
        effect = f"k3 falls from {none:.1e} to {left:.1e}"
    else:
        effect = f"k3 is {left:.1e}, which is no gain over {none:.1e}"
    lines = [f"auto turns on {' and '.join(sorted(fixes))}: {effect}. TIS corrects what is left."]
    if is_moe and "routing replay" not in fixes:
        lines.append("It also turns on routing replay wherever that can run.")
    if any(name.endswith("trainer only") for name in k3):
        lines.append("The server's head is not float32, so the gain from a float32 head on both sides is not measured.")
    if left > NEEDS_NO_FIX_K3 and k3.get(_FLOAT16, left) * _WORTH < left:
        lines.append(f"float16 on both sides gives {k3[_FLOAT16]:.1e}, if the model trains in it.")
    if left > ANY_MODEL_K3:
        lines.append(f"{left:.1e} is more than rounding explains. Write a --capture, and run `tim doctor` on it.")
    lines.append("A launch may rule a feature out, which ++tim.dry_run=true shows.")
    return [*lines, "Advised recipe: +tim@tim=auto"]
