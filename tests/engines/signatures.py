"""Records what each patch's target takes in the versions that CI does not install: python -m tests.engines.signatures

It reads their source, so a version that cannot be imported on a CPU is covered too.
"""

import ast
import json
import re
import sys
import tempfile
from pathlib import Path

from tests.engines.stacks import SGLANG, TRL, VLLM
from tests.engines.trainer_stacks import MEGATRON
from tests.launcher import ROOT, environment, installed, launch

RECORD = Path(__file__).with_name("signatures.json")
# As in vllm-0.36.0 or verl-main: a package, and a version of it other than CI's.
VERSIONS = sorted(path.stem for path in RECORD.with_name("packages").iterdir() if re.search(r"-(\d|main)", path.stem))


def declared(folder):
    """Each patch's target with the parameters that it expects, and each name that is imported from veRL.

    Leaves patches.md in `folder`.
    """
    command = [sys.executable, "-m", "tests.engines.programs.patch_table"]
    launch(command, folder, environment(folder, VLLM, SGLANG, MEGATRON, TRL))
    nodes = (node for path in ROOT.glob("adapters/**/*.py") for node in ast.walk(ast.parse(path.read_bytes())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith("verl.")]
    names = [(f"{node.module}:{alias.name}", None) for node in imports for alias in node.names]
    return json.loads((folder / "patches.json").read_text()) + names


def belongs_to(version, target):
    return re.split("[.:]", target)[0] == version.partition("-")[0]


def parameters(folder, target):
    """Separated by spaces. None if there is no such target, and "" for one that is no function."""
    module, _, name = target.partition(":")
    found = _find(folder, module, name.split("."))
    if not isinstance(found, ast.FunctionDef | ast.AsyncFunctionDef):
        return found and ""
    return " ".join(each.arg for each in (*found.args.posonlyargs, *found.args.args, *found.args.kwonlyargs))


def _find(folder, module, names):
    """Follows imports and base classes."""
    stem = folder.joinpath(*module.split("."))
    path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    if not path.exists():
        return None
    if stem.joinpath(f"{names[0]}.py").exists():
        return ast.Module()
    body = ast.parse(path.read_bytes()).body
    node = _binding(body, names[0])

    def follow(source, name):
        package = path.relative_to(folder).parts[: -source.level] if source.level else ()
        return _find(folder, ".".join(filter(None, [*package, source.module])), [name, *names[1:]])

    if node is None:
        starred = (each for each in body if isinstance(each, ast.ImportFrom) and each.names[0].name == "*")
        return next(filter(None, (follow(source, names[0]) for source in starred)), None)
    if isinstance(node, ast.ImportFrom):
        if len(names) == 1 and not node.level and node.module.split(".")[0] != module.split(".")[0]:
            return node  # another package's
        return follow(node, next(alias.name for alias in node.names if (alias.asname or alias.name) == names[0]))
    if len(names) == 1 or not isinstance(node, ast.ClassDef):
        return node
    inherited = (_find(folder, module, [base.id, names[1]]) for base in node.bases if isinstance(base, ast.Name))
    return _binding(node.body, names[1]) or next(filter(None, inherited), None)


def _binding(body, name):
    for node in reversed(body):
        if isinstance(node, ast.If | ast.Try):
            if found := _binding(node.body, name):
                return found
        elif isinstance(node, ast.ImportFrom):
            if name in (alias.asname or alias.name for alias in node.names):
                return node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            if name in map(ast.unparse, getattr(node, "targets", None) or [node.target]):
                return node
        elif getattr(node, "name", None) == name:
            return node
    return None


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        targets = sorted({target for target, _ in declared(Path(scratch))})
    record = {}
    for version in VERSIONS:
        if ours := [target for target in targets if belongs_to(version, target)]:
            record[version] = {target: parameters(installed(version), target) for target in ours}
    RECORD.write_text(json.dumps(record, indent=1) + "\n")
    print(f"Wrote {RECORD.relative_to(ROOT)}")
