"""Removing mismatch at its source: routing replay, a float32 head and sampling replay."""
