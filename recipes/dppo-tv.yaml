# DPPO: weight each token by old / rollout, and drop it if the update pushes a total variation above 0.15 further.
corrections:
  tis: {level: token, action: clip, upper: null}
  divergence_gate: {measure: tv, level: token, policy: current, direction: away, threshold: 0.15}
