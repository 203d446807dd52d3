"""How often the post-mortem is right, and how fast it reads. docs/postmortem.md has the commands and the results."""
