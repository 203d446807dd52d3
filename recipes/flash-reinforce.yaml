# FlashREINFORCE: weight each token by old / rollout, and drop a sequence whose mean binary KL is above 0.003.
corrections:
  tis: {level: token, action: clip, upper: null}
  divergence_gate: {measure: kl, level: sequence, policy: current, threshold: 0.003}
