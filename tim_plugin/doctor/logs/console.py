"""veRL's console log: a line `step:N - name:value - ...` for each step, among all else that the job printed."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tim_plugin.doctor.logs import names, text
from tim_plugin.doctor.logs.log_file import LogFile

# Whatever Ray, Slurm or tqdm put before it does not matter, but `timing_s/step:12` starts no line.
STEP = re.compile(r"step:(?:(?<![A-Za-z/_]step:)|(?<=\[0mstep:))([0-9]{1,12})(?= - )")
_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?|nan|inf)"
_LINE_END = r"(?:\x1b\[[0-9;]*m|[ \t])*(?:\[repeated [0-9]+x across cluster\][^\n]{0,500})?\n"
_SAVED = re.compile(
    r"(?:local_global_step_folder:|Saving (?:actor )?checkpoint to:?|Saved model to|Resuming from) "
    r"([^\n]{1,1000}?)/global_step_([0-9]{1,12})"
)
_LOCAL_DIR = re.compile(r"'default_local_dir': '([^\n']{1,1000})'")
_BYPASS = "'bypass_mode': True"
# A line that ends at a metric is torn, unless at least one in this many of the lines with that metric end there.
_ENDS_ONE_IN = 4


def read(path: Path) -> LogFile:
    log = LogFile(path)
    endings: Counter[str] = Counter()
    for block in text.blocks(log):
        pair = _pair_pattern(log.drop_superseded())
        for step, start, end in _step_lines(block):
            log.has_steps = True
            pairs = pair.findall(block, start, end)
            if pairs and pairs[-1][2]:
                last = pairs[-1][0]
                endings[last] += 1
                if _ENDS_ONE_IN * endings[last] <= len(log.columns.get(last, ())) and last in names.CURVES:
                    pairs.pop()
            if pairs:
                log.add(step, [(name, float(value)) for name, value, _ in pairs])
        _read_settings(block, log)
    return log


@functools.cache
def _pair_pattern(wanted: frozenset[str]) -> re.Pattern[str]:
    """A value counts only if the next pair or the line's end follows it, since another process may have cut it off."""
    name = "|".join(map(re.escape, sorted(wanted)))
    return re.compile(rf" - ({name}):(?:np\.\w+\()?({_NUMBER})\)?(?:(?= - )|({_LINE_END}))")


def _step_lines(block: str) -> Iterator[tuple[int, int, int]]:
    """Yields each step, and where its pairs start and end: with its line, or where another step's were written into
    it.
    """
    current = STEP.search(block)
    while current:
        following = STEP.search(block, current.end())
        limit = following.start() if following else len(block)
        yield int(current[1]), current.end(), block.find("\n", current.end(), limit) + 1 or limit
        current = following


def _read_settings(block: str, log: LogFile) -> None:
    log.is_bypass |= _BYPASS in block
    if not log.saved and "'default_local_dir'" in block and (match := _LOCAL_DIR.search(block)):
        log.checkpoint_folder = Path(match[1])
    if "/global_step_" in block:
        for line in block.split("\n"):
            if "/global_step_" in line and (match := _SAVED.search(line)):
                log.checkpoint_folder = Path(match[1])
                log.saved.add(int(match[2]))
