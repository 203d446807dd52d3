"""How often `tim doctor` names the right cause, and how fast. docs/doctor.md has the results."""
