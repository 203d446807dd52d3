"""A program that builds its config with Hydra's `compose`. With OWN_RAY=1 it starts Ray by itself too."""

import os
import sys

from hydra import compose, initialize_config_module

if __name__ == "__main__":
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", sys.argv[1:])

    import ray
    import verl
    from verl.trainer.main_ppo import run_ppo

    if verl.__version__ == "0.8.0":
        from verl.trainer.main_ppo import TaskRunner

        TaskRunner = ray.remote(TaskRunner)
    else:
        from verl.trainer.main_ppo_v0 import TaskRunner

    if os.environ.get("OWN_RAY"):
        from tests.runs.own_ray import start_ray

        start_ray(config)
        ray.get(TaskRunner.remote().run.remote(config))
    else:
        run_ppo(config, TaskRunner)
