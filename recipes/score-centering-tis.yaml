# Score centering, with each token weighted by θ / rollout, clipped above at 2.
score_centering: {top_k: 128}
corrections:
  tis: {level: token, action: clip, upper: 2.0}
