"""Starts one of veRL's rollout servers as a launch configures it, and saves what it records of each draw."""

import sys

import ray
import torch
from omegaconf import OmegaConf

from tests.adapters.verl.configs import composed
from tests.engines.programs.rollout import sglang_server, vllm_server
from tim_adapters.verl.engines.known import engine_named
from tim_adapters.verl.launch import launch as start_up
from tim_adapters.verl.launch import prepare
from tim_adapters.verl.settings import Launch


def serve(*overrides):
    """The launch, and its server before the plugin has aligned it."""
    config = composed(*overrides)
    start_up(config, on_cpu=True)
    ray.init(**OmegaConf.to_container(config.ray_kwargs.ray_init, resolve=True) | {"num_cpus": 1})
    launch = Launch(config, prepare(config))
    server, _ = {"vllm": vllm_server, "sglang": sglang_server}[launch.get("rollout.name")](launch, None)
    ray.get(server.launch_server.remote())
    return launch, server


def main():
    launch, server = serve(*sys.argv[1:])
    name, rollout, prompts = launch.get("rollout.name"), launch.get("rollout"), torch.load("prompts.pt")
    engine_named(name).align([server], launch)
    params = {key: rollout[key] for key in ("temperature", "top_p", "top_k")}
    params |= {"max_tokens": 12, "logprobs": True, "ignore_eos": True, **({"seed": 0} if name == "vllm" else {})}

    def ask(index, ids, **changes):
        """One at a time, so that the server's seed decides every token."""
        output = ray.get(server.generate.remote(ids, params | changes, f"request{index}"))
        found = {"ids": ids + list(output.token_ids), "log_probs": output.log_probs}
        return found | {"routes": torch.tensor(output.routed_experts), **output.extra_fields}

    rows = [ask(index, ids) for index, ids in enumerate(prompts)]
    torch.save((rows, ask("greedy", prompts[0], temperature=0, top_p=1.0, top_k=-1)), "output.pt")


if __name__ == "__main__":
    main()
