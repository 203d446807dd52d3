"""What runs in an agent-loop worker."""
