"""Finds the first module whose output differs between two models, given equal inputs."""
