"""veRL's real config, composed by Hydra from a command line."""

from hydra import compose, initialize_config_module


def composed(*overrides):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", ["actor_rollout_ref.rollout.name=vllm", *overrides])
