"""Runs the checks of exact mode's kernels, at sizes that fill no tile, in each dtype."""

import functools
from collections.abc import Callable

import torch

from benchmarks.gpu.sheet import Sheet
from tests.fixtures.kernel_checks import (
    CHECKS,
)
from tim_plugin.exact import kernels


def _run(check: Callable[[torch.dtype, str], None], dtype: torch.dtype, sheet: Sheet) -> None:
    check(dtype, sheet.device)
    sheet.write({"name": f"{check.__name__} in {dtype}", "status": "passed"})


STEPS = {
    f"{check.__name__} in {dtype}": functools.partial(_run, check, dtype)
    for dtype in kernels.DTYPES
    for check in CHECKS
}
