# Subtract the mean of the score function under the rollout, estimated from the engine's top 128 tokens.
score_centering: {top_k: 128}
