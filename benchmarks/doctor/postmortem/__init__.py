"""How often the post-mortem is right, and how fast it reads. docs/results.md has the results."""
