# Reject sequences by k3 of θ / old (arXiv 2605.14220).
corrections:
  sequence_rejection: {ratio: ppo, estimator: k3, reduce: mean, threshold: 0.001}
