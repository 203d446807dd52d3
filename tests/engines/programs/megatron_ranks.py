"""Replays the routes in ./input.pt through veRL's Megatron engine on two ranks, once for each layout."""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from megatron.core import parallel_state
from verl.utils.megatron_utils import unwrap_model
from verl.utils.tensordict_utils import get_tensordict
from verl.workers import config
from verl.workers.engine.megatron import MegatronEngineWithLMHead


def jagged(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def summed_log_probs(model_output, **_):
    return sum(row[:-1].sum() for row in model_output["log_probs"].unbind()), {}


def replay(layout, sequences, routes):
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    engine = MegatronEngineWithLMHead(
        config.HFModelConfig(path="model", override_config={"attn_implementation": "sdpa"}),
        config.McoreEngineConfig(
            vanilla_mbridge=True,
            router_replay=config.EngineRouterReplayConfig(mode="R3"),
            override_transformer_config=recompute,
            **layout,
        ),
        config.McoreOptimizerConfig(total_training_steps=1),
        config.McoreCheckpointConfig(),
    )
    engine.initialize()
    mask = jagged([torch.ones_like(ids[1:]) for ids in sequences])
    batch = get_tensordict(
        {"input_ids": jagged(sequences), "routed_experts": jagged(routes), "loss_mask": mask, "response_mask": mask},
        {"temperature": 1.0, "use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2, "enable_routing_replay": True},
    )
    with engine.train_mode():
        output = engine.forward_backward_batch(batch, summed_log_probs)
        layers = unwrap_model(engine.module[0]).decoder.layers
        gradients = {layer.layer_number - 1: layer.mlp.router.weight.main_grad.clone() for layer in layers}
    # Only the last pipeline stage has log-probs.
    log_probs = [row[:-1].clone() for row in output["model_output"]["log_probs"].unbind()] if output else None
    parallel_state.destroy_model_parallel()
    return {"log_probs": log_probs, "router_gradients": gradients}


def main(rank):
    dist.init_process_group("gloo", Path("rendezvous").absolute().as_uri(), rank=rank, world_size=2)
    layouts, sequences, routes = torch.load("input.pt")
    torch.save({name: replay(layout, sequences, routes) for name, layout in layouts.items()}, f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
