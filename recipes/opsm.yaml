# Drop sequences with a negative advantage that the policy has moved away from.
corrections:
  opsm: {behavior: rollout, delta: 0.1}
