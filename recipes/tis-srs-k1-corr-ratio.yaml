# TIS, and reject the sequences whose k1 of old / rollout stands out (arXiv 2605.14220).
corrections:
  tis: {level: token, action: clip, upper: 2.0}
  sequence_rejection: {ratio: corr, estimator: k1, reduce: mean, threshold: auto}
