# For a quantised rollout: the trainer's forward pass rounds its weights as the engine does.
match_quantization: true
