"""Show versions, and which features this environment supports."""

import argparse
import importlib.util
import os
import platform
from importlib import metadata

import torch
from tabulate import tabulate

from tim_adapters.verl.compat import SUPPORT
from tim_plugin.config.plugins import load_plugins
from tim_plugin.corrections.registry import CORRECTIONS, LOSSES
from tim_plugin.errors import TimError
from tim_plugin.exact.backends.compiler import find_compiler
from tim_plugin.hf.precision import has_native_bf16
from tim_plugin.version import __version__

_PACKAGES = ("torch", "transformers", "verl", "ray", "TransferQueue", "vllm", "sglang", "megatron-core")
_DEMO_PACKAGES = ("verl", "TransferQueue", "pyzmq", "msgspec", "fastapi", "uvicorn", "cachetools", "nvtx", "matplotlib")


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def verl_problem() -> str | None:
    """Returns why `+tim@tim=RECIPE` would not work here."""
    version = installed("verl")
    allowed = os.environ.get("VERL_USE_EXTERNAL_PLUGINS", "auto").strip().lower()
    if version is None or SUPPORT.refusal(version):
        return f"veRL is {version or 'not installed'}; run `pip install verl=={SUPPORT.advised}`"
    if allowed != "auto" and "tim" not in [name.strip() for name in allowed.split(",")]:
        return f"VERL_USE_EXTERNAL_PLUGINS={allowed} keeps veRL from loading the plugin; unset it, or add tim"
    if not metadata.entry_points(group="verl.plugins", name="tim"):
        return "the entry point is missing; install the plugin with pip"
    return None


def demo_problem() -> str | None:
    missing = [package for package in _DEMO_PACKAGES if not installed(package)]
    if missing:
        return f"{', '.join(missing)} not installed; in a clone of tim-plugin, run `pip install '.[demo]'`"
    return verl_problem()


def exact_problem() -> str | None:
    if torch.cuda.is_available() and not importlib.util.find_spec("triton"):
        return "Triton is not installed; run `pip install triton`"
    if find_compiler():
        return None
    return "its kernels need a C compiler; install gcc, or set CC"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(args: argparse.Namespace) -> int:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    rows = {"tim-plugin": __version__, "python": platform.python_version()}
    rows |= {package: installed(package) or "not installed" for package in _PACKAGES}
    rows["CPU"] = f"{platform.machine()}, {os.cpu_count()} cores, bf16 {'native' if has_native_bf16() else 'emulated'}"
    rows["GPU"] = f"{len(gpus)} x {gpus[0]}" if gpus else "none"
    print(tabulate(rows.items(), tablefmt="plain", disable_numparse=True))

    problems = {"+tim@tim=RECIPE in veRL": verl_problem(), "tim demo": demo_problem(), "exact mode": exact_problem()}
    rows = {name: f"no: {problem}" if problem else "yes" for name, problem in problems.items()}
    status = 0
    try:
        load_plugins()
    except TimError as error:
        rows["plugins"] = f"no: {error}"
        status = 1
    rows["corrections"] = ", ".join(sorted(CORRECTIONS))
    rows["losses"] = ", ".join([*sorted(LOSSES), "veRL's own"])
    print()
    print(tabulate(rows.items(), tablefmt="plain", disable_numparse=True))
    return status
