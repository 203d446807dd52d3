# Drop a sequence whose geometric mean of old / rollout is outside [0.999, 1.001].
corrections:
  ratio_gate: {level: geometric, lower: 0.999, upper: 1.001}
