"""The built-in rollout engine."""
