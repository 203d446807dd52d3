"""The proxy's cost in time and memory, and what it keeps through a crash. The engine is a stand-in."""
