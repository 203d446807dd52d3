"""An engine that is not in exact mode does not pay for importing it."""

import subprocess
import sys

PROGRAM = """
import sys, tim_adapters.sglang.exact, tim_adapters.vllm.exact
print(*sorted(name for name in sys.modules if name.startswith(("torch", "tim_plugin.exact", "tim_plugin.serve."))))
"""


def test_the_modules_that_register_exact_mode_import_only_its_names():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split() == ["tim_plugin.serve.options"]
