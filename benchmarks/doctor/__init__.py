"""How often `tim doctor` names the right cause, and how fast. docs/results.md has the results."""
