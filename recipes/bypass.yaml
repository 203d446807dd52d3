# Skip the recompute: the rollout's log-probs are the PPO anchor.
bypass: true
