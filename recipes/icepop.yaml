# Weight each token by old / rollout, and drop those outside [0.5, 5].
corrections:
  tis: {level: token, action: mask, lower: 0.5, upper: 5.0}
