"""The veRL adapter. `plugin` is the entry point; docs/patches.md lists every patch."""
