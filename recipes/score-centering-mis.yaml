# Score centering, with each token weighted by θ / rollout, and a weight of 0 outside [0.5, 5].
score_centering: {top_k: 128}
corrections:
  tis: {level: token, action: mask, lower: 0.5, upper: 5.0}
