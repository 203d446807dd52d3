# DPPO: weight each token by old / rollout, and drop it if the update pushes a binary KL above 0.05 further.
corrections:
  tis: {level: token, action: clip, upper: null}
  divergence_gate: {measure: kl, level: token, policy: current, direction: away, threshold: 0.05}
