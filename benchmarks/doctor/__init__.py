"""How often `tim doctor` names the right cause, and how fast. docs/benchmarks.md has the results."""
