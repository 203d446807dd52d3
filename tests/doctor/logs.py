"""Made-up runs, written by veRL's own loggers."""

import contextlib
import io
import os
from unittest import mock

import numpy as np
import pandas as pd
from verl.utils.tracking import Tracking

K3 = "rollout_corr/k3_kl"
LED = {"turned_at": 40, "first_mover": "mismatch", "mismatch": "led", "resume_from": 20}


def history(first=1, last=60, rise=30, turn=40, seed=0):
    """Each step's metrics. k3 jumps at `rise`, the reward crashes at `turn`, and every tenth step is saved."""
    rng = np.random.default_rng(seed)
    steps = {}
    for step in range(first, last + 1):
        noise = rng.normal(1, 0.03, 5).tolist()
        steps[step] = {
            "training/global_step": step,
            "actor/entropy": 0.3 * noise[0],
            K3: (5e-5 if step < rise else 0.05) * noise[1],
            "actor/grad_norm": np.float64(0.2 * noise[2]),
            "critic/score/mean": (0.6 if step < turn else 0.05) * noise[3],
            "timing_s/step": 12,
            "response_length/mean": np.float32(900 * noise[4]),
            **({"timing_s/save_checkpoint": 3.5} if step % 10 == 0 else {}),
            "perf/throughput": 2100.5,
        }
    return steps


def renamed(steps, old, new):
    return {step: {new if key == old else key: value for key, value in row.items()} for step, row in steps.items()}


def _log(steps, backend, **environment):
    printed = io.StringIO()
    with mock.patch.dict(os.environ, environment), contextlib.redirect_stdout(printed):
        tracking = Tracking("project", "run", [backend])
        for step, metrics in steps.items():
            tracking.log(metrics, step)
        if backend != "console":
            tracking.logger.pop(backend).finish()
    return printed.getvalue()


def console_text(steps):
    return _log(steps, "console")


def console(path, steps):
    path.write_text(console_text(steps))
    return path


def file_logger(path, steps):
    _log(steps, "file", VERL_FILE_LOGGER_PATH=str(path))
    return path


def tensorboard(path, steps):
    _log(steps, "tensorboard", TENSORBOARD_DIR=str(path))
    return path


def wandb_history(path, steps):
    """As `run.history().to_csv(path)` writes it."""
    pd.DataFrame([row | {"_step": step} for step, row in steps.items()]).to_csv(path)
    return path


def wandb_chart(path, *runs, names=None):
    """As a chart's "Export as CSV" writes it. Each run is its name and its steps."""
    columns = []
    for run, steps in runs:
        table = pd.DataFrame.from_dict(steps, orient="index")
        for name in names or table.columns:
            columns += [table[name].rename(f"{run} - {name}{suffix}") for suffix in ("", "__MIN", "__MAX")]
    pd.concat(columns, axis=1).sort_index().to_csv(path, index_label="Step", quoting=1)
    return path


def order(result):
    return {key: result["timeline"][key] for key in LED}
