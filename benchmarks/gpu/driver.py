"""Starts each part's process, and records how it ended."""

import os
import platform
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks.gpu import results
from benchmarks.gpu.parts import PARTS
from benchmarks.gpu.wheels import ROOT
from benchmarks.hardware import describe
from tim_plugin import __version__


def machine(toy: bool) -> dict[str, object]:
    versions = {"python": platform.python_version(), "tim-plugin": __version__}
    versions |= {name: version(name) for name in ("torch", "transformers", "pydantic")}
    if toy:
        return {"gpu": False, "sizes": "toy", "device": describe(), **versions}
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU, so nothing was checked. --toy rehearses on the CPU.")
    card = torch.cuda.get_device_properties(0)
    hardware = {"device": card.name, "capability": f"{card.major}.{card.minor}", "memory_gib": card.total_memory >> 30}
    return {
        "gpu": True,
        "sizes": "real",
        **hardware,
        **versions,
        "triton": version("triton"),
        "cuda": torch.version.cuda,
    }


def run(parts: Sequence[str], toy: bool, out: Path, timeout: float, site: str) -> int:
    here = machine(toy)
    with results.editing(out) as found:
        if found.setdefault("machine", here) != here:
            sys.exit(f"{out} holds the results of {found['machine']}, but this is {here}. Name another file with --out")
    for name in parts:
        print(f"\n== {name}", flush=True)
        _run_part(name, toy, out, timeout, site)
    records = results.read(out)["parts"]
    rows = []
    for name in PARTS:
        record = records.get(name, {"status": "not run", "entries": []})
        counts = Counter(entry["status"] for entry in record["entries"])
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        rows.append([name, record["status"], record.get("seconds"), tally, record.get("error")])
    print("\n" + tabulate(rows, ["part", "status", "seconds", "entries", "error"]))
    if targets := _targets(records):
        print("\n" + tabulate(targets, ["part", "speed", "found", "target", "met"], missingval="not judged"))
    print(f"\n{'NOT A GPU RUN: toy sizes on ' if toy else ''}{here['device']}. Results: {out}")
    return int(any(records[name]["status"] != "passed" for name in parts))


def _targets(records: dict[str, Any]) -> list[list[object]]:
    entries = ((part, entry) for part, record in records.items() for entry in record["entries"] if "target" in entry)
    return [[part, entry["name"], entry["value"], entry["target"], entry["met"]] for part, entry in entries]


def _run_part(name: str, toy: bool, out: Path, timeout: float, site: str) -> None:
    with results.editing(out) as found:
        found.setdefault("parts", {})[name] = {"status": "unfinished", "entries": []}
    command = [sys.executable, "-m", "benchmarks.gpu.part", name, "cpu" if toy else "cuda", str(out)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([site, os.environ.get("PYTHONPATH", str(ROOT))])}
    start, error = time.perf_counter(), None
    try:
        if code := subprocess.run(command, cwd=ROOT, env=environment, timeout=timeout).returncode:
            error = f"its process ended with code {code}"
    except subprocess.TimeoutExpired:
        error = f"it was stopped after {timeout:g} s"
    with results.editing(out) as found:
        record = found["parts"][name]
        failures = [entry["name"] for entry in record["entries"] if entry["status"] == "failed"]
        error = error or next(iter(failures), None)
        record.update(status="failed" if error else "passed", seconds=round(time.perf_counter() - start), error=error)
