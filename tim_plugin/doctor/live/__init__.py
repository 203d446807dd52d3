"""Diagnosis inside a running job, with the engine and the trainer that it already holds."""
