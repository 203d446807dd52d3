"""Scoring a capture's tokens again with a model, as configured or with changes."""
