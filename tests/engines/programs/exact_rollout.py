"""Starts veRL's server as a launch configures it, with no trainer, and saves all that it shows of `prompts.pt`."""

import functools
import sys
import time

import ray
import torch
from omegaconf import OmegaConf

from tests.adapters.verl.configs import composed
from tests.engines.programs.rollout import sglang_server, vllm_server
from tim_adapters.verl.engines.known import engine_named
from tim_adapters.verl.fields import SETS_FIELD
from tim_adapters.verl.launch import launch as start_up
from tim_adapters.verl.launch import prepare
from tim_adapters.verl.settings import Launch
from tim_plugin.engine.selftest import self_test_prompts


def sample(server, rollout, prompts, name):
    params = {key: rollout[key] for key in ("temperature", "top_k", "top_p")}
    params |= {"max_tokens": rollout.response_length, "logprobs": True, "ignore_eos": True}
    calls = [server.generate.remote(ids, dict(params), f"{name}{index}") for index, ids in enumerate(prompts)]
    return [
        (ids, list(output.token_ids), list(output.log_probs), output.extra_fields.get(SETS_FIELD))
        for ids, output in zip(prompts, ray.get(calls), strict=True)
    ]


def main():
    config = composed(*sys.argv[1:])
    start_up(config, on_cpu=True)
    ray.init(**OmegaConf.to_container(config.ray_kwargs.ray_init, resolve=True) | {"num_cpus": 1})
    launch = Launch(config, prepare(config))
    name = launch.get("rollout.name")
    engine = engine_named(name)
    server, _ = {"vllm": vllm_server, "sglang": sglang_server}[name](launch, None)
    ray.get(server.launch_server.remote())
    engine.align([server], launch)

    prompts = torch.load("prompts.pt")
    roll = functools.partial(sample, server, launch.get("rollout"))
    found = {"rows": roll(prompts[:1], "alone")}  # whose prefix is then cached
    start = time.perf_counter()
    found["rows"] += roll(prompts, "together")
    found["seconds"] = time.perf_counter() - start
    found["ranks"] = [rank.to_text() for rank in engine.read_weights({"engine": server})["engine"]]
    if launch.tim.exact:
        found["evidence"], _ = engine.self_test(server, launch, self_test_prompts(max(prompts[0]) + 1, None), {})
    torch.save(found, "output.pt")


if __name__ == "__main__":
    main()
