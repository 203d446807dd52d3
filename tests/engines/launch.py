"""Runs a command with the engines' packages and the shims on its path, and pytest's own process without them."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import pytest

from tests.engines.stacks import Stack
from tim_plugin.cli.demo import verl_environment

HERE = Path(__file__).parent
_TIMEOUT_SECONDS = 1200


@contextlib.contextmanager
def running(command: list[str], folder: Path, *stacks: Stack, **variables: str) -> Iterator[psutil.Popen]:
    environment = _environment(folder, stacks) | variables
    with (folder / "output.log").open("wb") as sink:
        process = psutil.Popen(command, env=environment, cwd=folder, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink)
    try:
        yield process
    finally:
        if process.is_running():  # Ray and the engine would outlive the test
            for member in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def launch(command: list[str], folder: Path, *stacks: Stack, fails: bool = False, **variables: str) -> None:
    with running(command, folder, *stacks, **variables) as process:
        code, log = process.wait(_TIMEOUT_SECONDS), folder / "output.log"
    if bool(code) != fails:
        pytest.fail(f"exit code {code}. The end of {log}:\n{log.read_text('utf-8', 'replace')[-6000:]}", pytrace=False)


def _environment(folder: Path, stacks: tuple[Stack, ...]) -> dict[str, str]:
    environment = verl_environment(folder / "metrics.jsonl")
    for stack in stacks:
        environment |= stack.environment
    packages = [_installed(name) for stack in stacks for name in stack.packages]
    path = [HERE / "shims", *packages, environment.get("PYTHONPATH")]
    return environment | {
        "PYTHONPATH": os.pathsep.join(str(entry) for entry in path if entry),
        "TIM_TEST_FOLDER": str(folder),
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        # torch.distributed asks the name server about ::ffff:127.0.0.1. This leaves glibc with /etc/hosts alone.
        "RES_OPTIONS": "attempts:0",
    }


def _installed(name: str) -> Path:
    folder = Path(sys.prefix, "engines", name)
    installed, wanted = folder / "installed.txt", HERE / "packages" / f"{name}.txt"
    if not installed.exists() or installed.read_bytes() != wanted.read_bytes():
        pytest.fail(f"{folder} is missing or out of date. Run {HERE / 'install.sh'} {sys.prefix}", pytrace=False)
    return folder
