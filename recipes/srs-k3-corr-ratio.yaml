# Reject sequences by k3 of old / rollout (arXiv 2605.14220).
corrections:
  sequence_rejection: {ratio: corr, estimator: k3, reduce: mean, threshold: 0.001}
