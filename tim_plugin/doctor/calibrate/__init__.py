"""Choosing and ranking corrections for a capture."""
