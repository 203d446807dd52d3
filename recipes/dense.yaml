# For dense models: a float32 output head on both sides, and TIS for what is left.
fp32_lm_head: true
corrections:
  tis: {level: token, action: clip, upper: 2.0}
