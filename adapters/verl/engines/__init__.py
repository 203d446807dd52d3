"""The rollout engines."""
