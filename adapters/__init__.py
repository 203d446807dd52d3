"""Everything that imports an RL framework or an engine. Adapters translate; the maths is in `tim_plugin`."""
