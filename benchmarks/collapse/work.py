"""Does the runs that a folder lacks, a few at a time and each on one thread."""

import functools
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable
from statistics import fmean

import torch
from tqdm import tqdm
from transformers.utils import logging

from benchmarks.collapse import confirm, models, pretrained, training
from benchmarks.collapse.grid import Run
from benchmarks.collapse.store import GRID, PRETRAINED, Store
from tim_plugin.cli import demo_task


def fill(store: Store, kind: str, runs: list[Run], jobs: int) -> None:
    missing = [run for run in runs if not store.has(kind, run)]
    starts = {store.start(run): run for run in missing if not store.start(run).exists()}
    _each(functools.partial(_write_start, store), list(starts.values()), jobs)
    _each(functools.partial(_train, store, kind), missing, jobs)


def _each(function: Callable[[Run], str], runs: list[Run], jobs: int) -> None:
    if not runs:
        return
    with multiprocessing.get_context("spawn").Pool(min(jobs, len(runs)), _prepare) as pool:
        for message in tqdm(pool.imap_unordered(function, runs), total=len(runs), unit="run"):
            tqdm.write(message)


def _prepare() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # for veRL's processes
    torch.set_num_threads(1)
    logging.disable_progress_bar()


def _write_start(store: Store, run: Run) -> str:
    folder = store.start(run)
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    if run in pretrained.RUNS:
        demo_task.write_pretrained(pretrained.MODEL, partial)
    else:
        models.write_start(partial, run.model, run.seed, store.setting)
    partial.rename(folder)
    return f"starting model {folder.name}"


def _train(store: Store, kind: str, run: Run) -> str:
    started = time.monotonic()
    if kind == GRID:
        result = training.train(run, store.setting, store.start(run))
    elif kind == PRETRAINED:
        result = pretrained.train(run, store.start(run))
    else:
        result = confirm.confirm(run, store.setting, store.start(run), store.folder / kind / run.name)
    result["seconds"] = time.monotonic() - started
    store.save(kind, run, result)
    judged = " ".join(f"{score:.2f}" for score in result["judged"])
    k3 = fmean(step["tim/k3"] for step in result["steps"])
    return f"{kind} {run.name}: judged {judged}, k3 {k3:.2g}, {result['seconds']:.0f} s"
