"""Each part runs in a process of its own. Its `STEPS` are functions that write on a `Sheet`."""

PARTS = ("kernels", "odd_sizes", "dense", "moe", "head", "routing", "fingerprint", "corrections")
