# TIS, and reject the sequences whose k3 of old / rollout stands out (arXiv 2605.14220).
corrections:
  tis: {level: token, action: clip, upper: 2.0}
  sequence_rejection: {ratio: corr, estimator: k3, reduce: mean, threshold: auto}
