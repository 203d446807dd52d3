# For MoE models: the engine's routes replayed, a float32 output head on both sides, and TIS.
routing_replay: true
fp32_lm_head: true
corrections:
  tis: {action: clip, upper: 2.0}  # written so, with no level, it gives way to veRL's own rollout_is
