# TIS, and drop a sequence in which any token has old / rollout below 0.0001.
corrections:
  tis: {level: token, action: clip, upper: 2.0}
  ratio_gate: {level: veto, lower: 0.0001, upper: null}
