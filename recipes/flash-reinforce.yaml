# FlashREINFORCE: weight each token by old / rollout, and drop a sequence whose mean binary KL stands out.
corrections:
  tis: {level: token, action: clip, upper: null}
  divergence_gate: {measure: kl, level: sequence, policy: current, threshold: auto}
