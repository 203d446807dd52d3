# IPO: weight each token by old / rollout, and drop it if θ is more than 0.1 from the rollout's probability.
corrections:
  tis: {level: token, action: clip, upper: null}
  divergence_gate: {measure: tv, level: token, policy: current, threshold: 0.1}
