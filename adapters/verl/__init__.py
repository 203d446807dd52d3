"""The veRL adapter. `plugin` is the entry point; docs/verl.md lists every seam and patch."""
