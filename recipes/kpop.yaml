# KPop: weight each token by old / rollout, and drop it if the binary KL in either direction is above 0.1.
corrections:
  tis: {level: token, action: clip, upper: null}
  divergence_gate: {measure: max_kl, level: token, policy: old, threshold: 0.1}
