"""Starts Ray without the plugin's variables, and prints what three kinds of actor find in their environment."""

import json
import os

import ray

from tests.adapters.verl.configs import composed
from tim_adapters.verl.cpu.cluster import prepare_cluster
from tim_adapters.verl.ray_setup import pass_on_variables


def start_ray(config):
    prepare_cluster(config)
    ray.init(**{key: value for key, value in config.ray_kwargs.ray_init.items() if key != "runtime_env"})


class Reader:
    def read(self):
        return [os.environ.get(name) for name in ("TIM_SWITCH", "OWN")]


if __name__ == "__main__":
    config = composed("+tim_platform=cpu", "+ray_kwargs.ray_init.runtime_env.env_vars.TIM_SWITCH=on")
    start_ray(config)
    pass_on_variables(config)

    actors = [
        ray.remote(Reader).remote(),
        ray.remote(Reader).options(runtime_env={"env_vars": {"OWN": "option"}}).remote(),
        ray.remote(runtime_env={"env_vars": {"OWN": "class", "TIM_SWITCH": "off"}})(Reader).remote(),
    ]
    print("found:", json.dumps(ray.get([actor.read.remote() for actor in actors])))
