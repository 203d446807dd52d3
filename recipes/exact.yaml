# Zero mismatch: the rollout engine and the trainer on the same batch-invariant kernels, with no recompute.
exact: true
