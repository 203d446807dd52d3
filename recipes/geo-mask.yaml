# Drop a sequence whose geometric mean of old / rollout stands out.
corrections:
  ratio_gate: {level: geometric, lower: auto, upper: auto}
