"""Explains a mismatch from a capture, and proposes corrections for what is left."""
