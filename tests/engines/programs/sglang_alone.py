"""As `rollout`, through SGLang's own `Engine`, for the versions that veRL's server cannot start."""

import os
import sys

import sglang
import torch
from omegaconf import OmegaConf
from sglang.srt.utils import kill_process_tree

from tests.adapters.verl.configs import composed
from tests.engines import tiny_moe
from tim_adapters.verl.engines.sglang import _ask_ranks
from tim_adapters.verl.launch import prepare
from tim_plugin.data.route_codec import decode_sglang_routes
from tim_plugin.data.routes import RouteLayout

LAYOUT = RouteLayout(tuple(range(tiny_moe.LAYERS)), tiny_moe.LAYERS, tiny_moe.EXPERTS, tiny_moe.TOP_K)


def main():
    prepare(config := composed(*sys.argv[1:]))
    os.environ.update(config.ray_kwargs.ray_init.runtime_env.env_vars)
    rollout = config.actor_rollout_ref.rollout
    options = OmegaConf.to_container(rollout.engine_kwargs.sglang)
    engine = sglang.Engine(model_path="model", disable_cuda_graph=True, enable_return_routed_experts=True, **options)
    params = {"temperature": rollout.temperature, "top_k": rollout.top_k, "max_new_tokens": 12, "ignore_eos": True}
    prompts, rows = torch.load("prompts.pt"), []
    outputs = engine.generate(
        input_ids=prompts, sampling_params=params, return_logprob=True, return_routed_experts=True
    )
    for prompt, output in zip(prompts, outputs, strict=True):
        ids, meta = torch.tensor(prompt + output["output_ids"]), output["meta_info"]
        log_probs = torch.tensor([step[0] for step in meta["output_token_logprobs"]])
        rows.append((ids, log_probs, decode_sglang_routes(meta["routed_experts"], LAYOUT, len(ids) - 1), None))
    held = [engine.loop.run_until_complete(_ask_ranks(engine))]
    torch.save((rows, held), "output.pt")


if __name__ == "__main__":
    try:
        main()
    finally:  # Python would wait for SGLang's subprocesses for ever
        kill_process_tree(os.getpid(), include_parent=False)
