"""One part's process: python -m benchmarks.gpu.part NAME DEVICE RESULT_FILE."""

import faulthandler
import gc
import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.gpu import results
from benchmarks.gpu.sheet import Entry, Sheet


def run_steps(name: str, sheet: Sheet) -> None:
    """A step that raises does not keep the next from running: time on the machine may be short."""
    with _recording_errors("import", sheet):
        for title, step in importlib.import_module(f"benchmarks.gpu.parts.{name}").STEPS.items():
            torch.manual_seed(0)
            with _recording_errors(title, sheet):
                step(sheet)
            gc.collect()  # an exact model refers to itself, and holds gigabytes until it is collected
            torch.cuda.empty_cache()  # an engine sizes its KV cache by the memory that is free


@contextmanager
def _recording_errors(name: str, sheet: Sheet) -> Iterator[None]:
    try:
        yield
    except Exception:
        sheet.write({"name": name, "status": "failed", "error": traceback.format_exc()})


def main(name: str, device: str, out: str) -> None:
    def write(entry: Entry) -> None:
        with results.editing(Path(out)) as found:
            found["parts"][name]["entries"].append(entry)
        details = ", ".join(f"{key} {value}" for key, value in entry.items() if key not in ("name", "status"))
        print(f"{entry['status']}: {entry['name']}. {details}", flush=True)

    faulthandler.enable()
    run_steps(name, Sheet(device, write))


if __name__ == "__main__":
    main(*sys.argv[1:])
