# Reject the sequences whose k3 of θ / old stands out (arXiv 2605.14220).
corrections:
  sequence_rejection: {ratio: ppo, estimator: k3, reduce: mean, threshold: auto}
