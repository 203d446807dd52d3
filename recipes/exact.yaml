# Zero mismatch: the built-in engine and the trainer on the same batch-invariant kernels, with no recompute.
exact: true
