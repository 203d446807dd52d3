"""Gathers the wheels that a bare GPU machine lacks. Run it anywhere with a network, and take the folder along."""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "gpu-wheels"
# torch and transformers bring these, in versions that suit them.
_PRESENT = {"torch", "numpy", "jinja2", "packaging", "pyyaml", "tqdm"}


def needed() -> list[str]:
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [each for each in dependencies if re.split(r"[^\w-]", each)[0].lower() not in _PRESENT]


def gather(python: str, machine: str) -> Path:
    folder = WHEELS / f"{python}-{machine}"
    shutil.rmtree(folder, ignore_errors=True)  # two versions of a package would unpack over each other
    target = [f"--python-version={python}", *(f"--platform=manylinux{tag}_{machine}" for tag in ("_2_28", "2014"))]
    options = ["--quiet", "--only-binary=:all:", f"--constraint={ROOT / 'constraints.txt'}", f"--dest={folder}"]
    subprocess.run([sys.executable, "-m", "pip", "download", *target, *options, *needed()], check=True)
    return folder


def unpack(site: Path) -> None:
    """Make `site` stand in for an install: the wheels for this Python, and the packages that pip would rename."""
    for wheel in (WHEELS / f"{sys.version_info.major}.{sys.version_info.minor}-{platform.machine()}").glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    for name in ("adapters", "recipes"):
        (site / f"tim_{name}").symlink_to(ROOT / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"], help="its processor")
    args = parser.parse_args()
    folder = gather(args.python, args.machine)
    sizes = [wheel.stat().st_size for wheel in folder.iterdir()]
    print(f"{len(sizes)} wheels, {sum(sizes) / 1e6:.1f} MB, in {folder}")


if __name__ == "__main__":
    main()
