"""The versions of veRL that the sweep runs. 0.9.1 is the development environment's own."""

from tests.engines.stacks import Stack

VERL = {name: Stack(() if name == "0.9.1" else (f"verl-{name}",), {}) for name in ("0.8.0", "0.9.0", "0.9.1", "main")}
DAPO = Stack(("dapo",), {})
