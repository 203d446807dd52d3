# Reject the sequences whose k3 of old / rollout stands out (arXiv 2605.14220).
corrections:
  sequence_rejection: {ratio: corr, estimator: k3, reduce: mean, threshold: auto}
