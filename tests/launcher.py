"""Starts a command for a test, and ends it with all that it started."""

import contextlib
import os
import re
import sys
from pathlib import Path
from subprocess import DEVNULL

import psutil
import pytest

from tim_plugin.cli.demo import verl_environment

ROOT = Path(__file__).parents[1]
_TIMEOUT_SECONDS = 1200


def environment(folder, *stacks, path=(), **variables):
    """The shims and the stacks' packages are on a command's path, and never on that of pytest's own process."""
    packages = [installed(name) for stack in stacks for name in stack.packages]
    shared = verl_environment(folder / "metrics.jsonl") | {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "tests" / "shims", *packages, ROOT, *path])),
        "TIM_TEST_FOLDER": str(folder),
        "RAY_DEDUP_LOGS": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        # torch.distributed asks the name server about ::ffff:127.0.0.1. This leaves glibc with /etc/hosts alone.
        "RES_OPTIONS": "attempts:0",
    }
    for stack in stacks:
        shared |= {"TORCHDYNAMO_DISABLE": "1", **stack.environment}
    return shared | variables


@contextlib.contextmanager
def running(command, folder, env):
    with (folder / "output.log").open("wb") as sink:
        process = psutil.Popen(list(map(str, command)), env=env, cwd=folder, stdin=DEVNULL, stdout=sink, stderr=sink)
    try:
        yield process
    finally:
        if process.poll() is None:  # Ray and the engine would outlive the test
            for member in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def launch(command, folder, env, fails=False):
    """Run a command to its end, and return what it printed. `fails` may be the exit code to expect."""
    with running(command, folder, env) as process:
        code = process.wait(_TIMEOUT_SECONDS)
    if (bool(code) if isinstance(fails, bool) else code) != fails:
        pytest.fail(f"exit code {code}. The end of {folder / 'output.log'}:\n{output(folder)[-6000:]}", pytrace=False)
    return output(folder)


def output(folder):
    return re.sub(r"\x1b\[\d+m", "", (folder / "output.log").read_text("utf-8", "replace"))


def pip(folder, *arguments):
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    launch([sys.executable, "-m", "pip", "-q", *arguments, *offline], folder, os.environ)


def installed(name):
    folder, lists = Path(sys.prefix, "engines", name), ROOT / "tests" / "engines"
    copy, wanted = folder / "installed.txt", lists / "packages" / f"{name}.txt"
    wanted = wanted if wanted.exists() else wanted.with_suffix(".git")
    if not copy.exists() or copy.read_bytes() != wanted.read_bytes():
        fix = f"{lists / 'install.sh'} {sys.prefix} {name}"
        pytest.fail(f"{folder} is missing or out of date. Run {fix}", pytrace=False)
    return folder
