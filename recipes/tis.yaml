# Weight each token by old / rollout, clipped above at 2.
corrections:
  tis: {level: token, action: clip, upper: 2.0}
