# For MoE models: the engine's routes replayed, a float32 output head on both sides, and TIS.
routing_replay: true
fp32_lm_head: true
corrections:
  tis: {level: token, action: clip, upper: 2.0}
