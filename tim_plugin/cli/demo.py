"""Train with the real veRL on this machine's CPU, and plot reward and mismatch."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tim_plugin.cli import demo_report, demo_task
from tim_plugin.cli.env import demo_problem
from tim_plugin.config.overrides import override_value
from tim_plugin.errors import TimError
from tim_plugin.hf.precision import has_native_bf16
from tim_plugin.hf.quantization import FORMATS

_PROMPTS = 8
_SAMPLES = 8
# On short prompts of one length, a tiny model's cached decoding and its forward pass agree to the bit.
_FILLER = 3
# After this long with no output, people think that it hangs.
_QUIET_SECONDS = 20
_LOSE_SYNC = "++actor_rollout_ref.rollout.engine_kwargs.tim.lose_sync"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a Hugging Face name or folder (default: a tiny random MoE, no download)")
    parser.add_argument("--recipe", help="as in +tim@tim=RECIPE (default: auto, with one sync lost on purpose)")
    parser.add_argument("--steps", type=int, help="training steps (default: 30, or 12 with --model)")
    parser.add_argument("--quantization", choices=FORMATS, help="quantise the rollout's weights, for a large mismatch")
    parser.add_argument("--out", type=Path, help="a new or empty folder for the results (default: tim-demo/TIME)")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="further veRL or tim overrides")


def run(args: argparse.Namespace) -> int:
    default_steps = 12 if args.model else 30
    steps = default_steps if args.steps is None else args.steps
    out = (args.out or Path("tim-demo", time.strftime("%Y%m%d-%H%M%S"))).absolute()
    if problem := demo_problem():
        raise TimError(problem)
    if steps < 1:
        raise TimError(f"--steps is {steps}; expected at least 1")
    started = time.monotonic()
    _prepare(out, args.model)
    filler, probes = (0, 48) if args.model else (_FILLER, 768)
    demo_task.write_dataset(out / "data.parquet", _PROMPTS * steps, filler)
    print("Measuring its mismatch with and without each fix, for the closing table.", flush=True)
    probed = demo_task.probe_model(out / "model", probes, filler)
    recipe = args.recipe or "auto"
    # The sync after this step is lost. Only under `auto` is it sure to be repaired.
    lost_sync = steps // 2 if recipe == "auto" and steps > 1 else None

    settings = {**verl_settings(out, steps, pretrained=bool(args.model)), "++tim.capture.dir": out / "captures"}
    settings["actor_rollout_ref.rollout.quantization"] = args.quantization
    if args.quantization and not args.recipe:  # `auto` would remove the mismatch that it was asked for
        settings["++tim.match_quantization"] = False
    if lost_sync:
        settings[_LOSE_SYNC] = lost_sync
    command = verl_command(f"+tim@tim={recipe}", *as_overrides(settings), *args.overrides)
    (out / "command.sh").write_text(launch_script(command), encoding="utf-8")
    print(f"Starting veRL with +tim@tim={recipe}, which takes about a minute. Its log is {out / 'verl.log'}")
    if lost_sync:
        print(f"To show the repair, the engine will drop the weight sync after step {lost_sync}, on purpose.")

    history = []
    for metrics in train(command, out):
        history.append(metrics)
        print(demo_report.progress(metrics, steps), flush=True)
    if not history:
        raise TimError(f"veRL ended without training a step. See {out / 'verl.log'}")
    demo_report.plot(history, lost_sync, out / "demo.png")
    print(f"\n{demo_report.summary(history)}\n")
    print(f"What each fix removes from the untrained model's mismatch, as `tim probe` shows it:\n\n{probed.table}\n")
    if lost_sync:
        print(f"{demo_report.lost_sync_outcome(history, lost_sync)}\n")
    print(f"Done in {time.monotonic() - started:.0f} s. Plot: {out / 'demo.png'}")
    print("Beside it: metrics.jsonl, captures/, and the veRL launch line in command.sh")
    print(f"To examine the captures: {shlex.join([_tim_program(), 'doctor', str(out / 'captures')])}")
    return 0


def verl_settings(folder: Path, steps: int, pretrained: bool = False) -> dict[str, object]:
    """Returns GRPO on the model and data in `folder`."""
    actor = "actor_rollout_ref.actor"
    settings = {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": folder / "data.parquet",
        "data.val_files": folder / "data.parquet",
        "data.train_batch_size": _PROMPTS,
        "data.max_prompt_length": 128,
        "data.max_response_length": demo_task.RESPONSE_TOKENS,
        "data.seed": 0,
        "actor_rollout_ref.model.path": folder / "model",
        "actor_rollout_ref.rollout.n": _SAMPLES,
        f"{actor}.ppo_mini_batch_size": _PROMPTS,
        f"{actor}.ppo_micro_batch_size_per_gpu": 32,
        f"{actor}.optim.lr": 3e-5 if pretrained else 1.5e-3,
        "reward.custom_reward_function.path": Path(demo_task.__file__),
        "trainer.logger": ["console", "file"],
        "trainer.total_training_steps": steps,
        "trainer.val_before_train": False,
        "trainer.resume_mode": "disable",
        "trainer.default_local_dir": folder / "checkpoints",
        "hydra.run.dir": folder / "hydra",
    }
    if pretrained and not has_native_bf16():  # emulated bf16 is up to 40 times as slow
        settings[f"+{actor}.fsdp_config.mixed_precision.param_dtype"] = "fp32"
    return settings


def as_overrides(settings: Mapping[str, object]) -> list[str]:
    return [f"{key}={override_value(value)}" for key, value in settings.items()]


def verl_command(*overrides: str) -> list[str]:
    return [sys.executable, "-m", "verl.trainer.main_ppo", "+tim_platform=cpu", *overrides]


def launch_script(command: list[str]) -> str:
    """Returns `command` for a shell, one override a line. The script's own arguments are further overrides."""
    lines = [f"VERL_PLATFORM=cpu {shlex.join(command[:3])}", *map(shlex.quote, command[3:]), '"$@"']
    return " \\\n    ".join(lines) + "\n"


def verl_environment(metrics_file: Path) -> dict[str, str]:
    return os.environ | {
        "VERL_PLATFORM": "cpu",
        "VERL_FILE_LOGGER_PATH": str(metrics_file),
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(metrics_file.parent / "cache"),
        "PYTHONUNBUFFERED": "1",
    }


def _tim_program() -> str:
    """`make demo` leaves its environment off the PATH."""
    if shutil.which("tim"):
        return "tim"
    return str(Path(sys.executable).with_name("tim"))


def _prepare(out: Path, model: str | None) -> None:
    from transformers.utils import logging

    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TimError(f"cannot create {out}: {error.strerror}. Choose another folder with --out") from None
    if any(out.iterdir()):
        raise TimError(f"{out} is not empty. Choose another folder with --out")
    logging.disable_progress_bar()
    print(f"Preparing {model or 'a tiny MoE'} and the task: repeat the digit in the prompt.", flush=True)
    try:
        if model:
            demo_task.write_pretrained(model, out / "model")
        else:
            demo_task.write_tiny_moe(out / "model")
    except (OSError, ValueError) as error:
        raise TimError(f"cannot prepare {model or 'the model'}: {error}") from None


def train(command: list[str], out: Path) -> Iterator[dict[str, float]]:
    """Run veRL, yielding each step's metrics and passing on what the plugin prints."""
    log = out / "verl.log"
    metrics_file = out / "metrics.jsonl"
    with log.open("wb") as sink:
        process = subprocess.Popen(
            command, env=verl_environment(metrics_file), stdin=subprocess.DEVNULL, stdout=sink, stderr=sink
        )
    positions = {log: 0, metrics_file: 0}

    def new_lines(path: Path) -> list[str]:
        data = path.read_bytes()[positions[path] :] if path.exists() else b""
        data = data[: data.rfind(b"\n") + 1]
        positions[path] += len(data)
        return data.decode("utf-8", "replace").splitlines()

    try:
        running = True
        last_output = time.monotonic()
        while running:
            time.sleep(0.25)
            running = process.poll() is None
            messages = demo_report.plugin_messages(new_lines(log))
            records = [json.loads(line) for line in new_lines(metrics_file)]
            if not messages and not records and time.monotonic() - last_output > _QUIET_SECONDS:
                messages = ["  still working ..."]
            for message in messages:
                print(message, flush=True)
            yield from ({"step": row["step"], **row["data"]} for row in records if "tim/seconds" in row["data"])
            if messages or records:
                last_output = time.monotonic()
    finally:
        if process.poll() is None:
            process.terminate()  # Ray's handler then ends the processes that it started
            process.wait()
    if process.returncode:
        tail = "\n".join(log.read_text("utf-8", "replace").splitlines()[-20:])
        raise TimError(f"veRL exited with code {process.returncode}. The end of {log}:\n{tail}")
