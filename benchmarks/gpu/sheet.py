"""What a part writes down: checks that pass or fail, and figures that are only measured."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from benchmarks.meters import peak_bytes, samples

Entry = dict[str, object]
Arms = Mapping[str, Callable[[], object]]


@dataclass(frozen=True)
class Sheet:
    device: str
    write: Callable[[Entry], None]

    @property
    def toy(self) -> bool:
        return self.device == "cpu"

    def at_most(self, name: str, value: float, limit: float) -> None:
        self._judge(name, value <= limit, value=_figure(value), at_most=_figure(limit))

    def above(self, name: str, value: float, limit: float) -> None:
        """For controls: a planted fault has to exceed the limit that the real thing keeps."""
        self._judge(name, value > limit, value=_figure(value), above=_figure(limit))

    def holds(self, name: str, condition: bool) -> None:
        self._judge(name, condition)

    def _judge(self, name: str, passed: bool, **figures: object) -> None:
        self.write({"name": name, "status": "passed" if passed else "failed", **figures})

    def measured(self, name: str, value: float) -> None:
        self.write({"name": name, "status": "measured", "value": _figure(value)})

    def target(self, name: str, value: float, *, least: float = 0, most: float = math.inf) -> None:
        """A speed that is aimed for. Missing it fails no part, and at toy sizes it is not judged."""
        goal = f"at least {least}" if least else f"at most {most}"
        met = None if self.toy else least <= value <= most
        self.write({"name": name, "status": "measured", "value": _figure(value), "target": goal, "met": met})

    def skipped(self, name: str, reason: str) -> None:
        self.write({"name": name, "status": "skipped", "reason": reason})

    def time(self, name: str, arms: Arms, repeats: int, calls: int = 1) -> dict[str, float]:
        """Each arm's median beside the first's, which is the stock path. `calls` run between two waits for the GPU."""
        if self.toy:
            repeats = calls = 1

        def repeated(arm: Callable[[], object]) -> Callable[[], None]:
            def call() -> None:
                for _ in range(calls):
                    arm()

            return call

        times = samples({arm: repeated(call) for arm, call in arms.items()}, repeats)
        middles = {arm: statistics.median(values) for arm, values in times.items()}
        spread = max((max(values) - min(values)) / middles[arm] for arm, values in times.items())
        milliseconds = {arm: 1000 * value / calls for arm, value in middles.items()}
        self._compare(f"time of {name}", "milliseconds", milliseconds, spread=_figure(spread))
        return middles

    def memory(self, name: str, arms: Arms) -> None:
        peaks = {arm: peak_bytes(call, self.device) / 2**20 for arm, call in arms.items()}
        self._compare(f"peak memory of {name}", "mib", peaks)

    def _compare(self, name: str, unit: str, values: Mapping[str, float], **figures: object) -> None:
        stock, *others = values
        ratios = {f"{arm} / {stock}": _figure(values[arm] / values[stock]) for arm in others}
        rounded = {arm: _figure(value) for arm, value in values.items()}
        self.write({"name": name, "status": "measured", "ratios": ratios, unit: rounded, **figures})


def _figure(value: float) -> float | str:
    """Four digits. JSON has no NaN."""
    if isinstance(value, int):
        return value
    return float(f"{value:.4g}") if math.isfinite(value) else str(value)


Step = Callable[[Sheet], None]


def named(*steps: Step) -> dict[str, Step]:
    return {step.__name__: step for step in steps}
