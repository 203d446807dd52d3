"""Checks every patch against the real package, and writes the table of docs/patches.md to ./patches.md."""

import importlib
import inspect
import json
from pathlib import Path

from tim_adapters.patch import DECLARED

ROOT = Path(__file__).parents[3]
# Only versions later than CI's have these. They are held against the record of signatures.
NEWER = ("VllmConfig._verify_aux_output_compatibility", "cpu.logprob:compute_token_logprobs")

for path in sorted([*ROOT.glob("adapters/**/*.py"), *ROOT.glob("hydra_plugins/*.py")]):
    if "patch(" in path.read_text():
        parts = path.relative_to(ROOT).with_suffix("").parts
        importlib.import_module(".".join(parts).removesuffix(".__init__").replace("adapters", "tim_adapters"))

rows = []
for patch in DECLARED:
    if not patch.target.endswith(NEWER):
        patch.check()
    file = Path(inspect.getfile(inspect.unwrap(patch.replacement))).resolve().relative_to(ROOT.resolve())
    package, name = patch.target.split(":")[0].split(".")[0], patch.target.split(":")[1]
    rows.append((str(file).removeprefix("adapters/"), f"| {package} `{name}` | {patch.summary} |"))
Path("patches.md").write_text("".join(f"{row} `{file}` |\n" for file, row in sorted(rows, key=lambda row: row[0])))
Path("patches.json").write_text(json.dumps([(patch.target, patch.expects) for patch in DECLARED]))
