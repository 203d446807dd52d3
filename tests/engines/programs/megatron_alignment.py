"""Runs the cases in ./input.pt through veRL's Megatron engine, with the plugin installed, on two ranks."""

import contextlib
import types
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing
from mbridge.models.qwen3moe import Qwen3MoEBridge
from megatron.core import parallel_state
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.moe.router import TopKRouter
from verl.utils.megatron.router_replay_patch import RouterReplay, apply_router_replay_patch
from verl.utils.megatron_utils import unwrap_model
from verl.utils.tensordict_utils import get_tensordict
from verl.workers import config
from verl.workers.engine.megatron import MegatronEngineWithLMHead

from tim_adapters.verl.actor.megatron import install
from tim_plugin import TimConfig, TimError
from tim_plugin.data.routes import RouteLayout

HEAD, BOTH = TimConfig(fp32_lm_head=True), TimConfig(fp32_lm_head=True, routing_replay=True)
# mbridge has no names for the dense layers that this family can have between its MoE layers.
Qwen3MoEBridge._MLP_MAPPING = Qwen3MoEBridge._MLP_MAPPING | {
    f"mlp.{ours}": [f"model.layers.{{layer_number}}.{name}.weight" for name in theirs]
    for ours, theirs in {
        "linear_fc1.weight": ["mlp.gate_proj", "mlp.up_proj"],
        "linear_fc1.layer_norm_weight": ["post_attention_layernorm"],
        "linear_fc2.weight": ["mlp.down_proj"],
    }.items()
}


@contextlib.contextmanager
def built(model, layout=None, mode="R3", transformer=None, options=None, **settings):
    transformer = dict(transformer or {})
    settings.setdefault("use_distributed_optimizer", False)  # which leaves each rank a part of the summed gradient
    if settings.setdefault("vanilla_mbridge", True) and layout:
        transformer["moe_layer_freq"] = [int(layer in layout.moe_layers) for layer in range(layout.layers)]
    engine = MegatronEngineWithLMHead(
        config.HFModelConfig(path=model, override_config={"attn_implementation": "sdpa"}, **options or {}),
        config.McoreEngineConfig(
            expert_tensor_parallel_size=1,
            router_replay=config.EngineRouterReplayConfig(mode=mode if layout else "disabled"),
            override_transformer_config=transformer,
            **settings,
        ),
        config.McoreOptimizerConfig(total_training_steps=1, lr=0.01),
        config.McoreCheckpointConfig(),
    )
    engine.initialize()
    for name in settings.keys() & vars(engine.tf_config):  # the bridge overrules some settings without a word
        assert getattr(engine.tf_config, name) == settings[name], name
    yield engine
    parallel_state.destroy_model_parallel()


def batch(inputs, size=2, **changes):
    rows = {**inputs, "response_mask": inputs["loss_mask"], **changes}
    images = {name: rows.pop(name) for name in rows.keys() & {"multi_modal_inputs"}}
    dynamic = {"use_dynamic_bsz": True, "max_token_len_per_gpu": 24} if rows.pop("dynamic", False) else {}
    return get_tensordict(
        {name: torch.nested.as_nested_tensor(row, layout=torch.jagged) for name, row in rows.items() if row} | images,
        {"temperature": 1.0, "use_dynamic_bsz": False, "micro_batch_size_per_gpu": size, "enable_routing_replay": True}
        | dynamic,
    )


def summed_log_probs(model_output, data, **_):
    pairs = zip(model_output["log_probs"].unbind(), data["loss_mask"].unbind(), strict=True)
    return sum((row[:-1] * mask[1:]).sum() for row, mask in pairs), {}


def log_probs(output):
    """None before the last pipeline stage."""
    return torch.cat([row[:-1] for row in output["model_output"]["log_probs"].unbind()]) if output else None


def score(engine, data):
    with engine.eval_mode():
        return log_probs(engine.infer_batch(data))


def modules(engine):
    return [module for chunk in engine.module for module in chunk.modules()]


def whole(shard):
    return gather_from_sequence_parallel_region(shard.detach())


def observe(engine, data):
    """Scores `data`, and measures from outside the head's error and the sites at which routers were overruled."""
    errors, overruled, unbuilt = [], [], []
    processor = engine._lm_head_logits_processor

    def on_head(layer, args, kwargs, output):
        hidden = whole(args[0]) if layer.sequence_parallel else args[0]
        weight = layer.weight if kwargs["weight"] is None else kwargs["weight"]
        if output[0].numel() == 1:  # the head runs later, in blocks
            unbuilt.append(hidden.double().transpose(0, 1) @ whole(weight).double().T)
        else:
            errors.append(float((output[0] - hidden.double() @ weight.double().T).abs().max()))

    def on_logits(logits, label, **options):
        scores = processor(logits, label=label, **options)
        if unbuilt:
            expected = unbuilt.pop().log_softmax(-1).gather(-1, label[..., None])[..., 0]
            errors.append(float((scores["log_probs"] - expected).abs().max()))
        return scores

    def on_router(router, args, output):
        own = router.gating(args[0]).flatten(0, 1).topk(router.topk).indices
        overruled.append(int((~output[1].gather(1, own)).any(1).sum()))

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(mock.patch.object(engine, "_lm_head_logits_processor", on_logits))
        for module in modules(engine):
            if isinstance(module, TopKRouter):
                hooks.enter_context(module.register_forward_hook(on_router))
            if getattr(module, "output_layer", None) is not None:
                hooks.enter_context(module.output_layer.register_forward_hook(on_head, with_kwargs=True))
        return {"log_probs": score(engine, data), "head_errors": errors, "overruled": sum(overruled)}


def gradients(engine):
    """Under transformers' names."""
    found = {}
    for chunk in unwrap_model(engine.module):
        if chunk.pre_process:
            found["model.embed_tokens.weight"] = whole(chunk.embedding.word_embeddings.weight.main_grad).clone()
        if chunk.post_process and chunk.output_layer.weight is not None:
            found["lm_head.weight"] = whole(chunk.output_layer.weight.main_grad).clone()
    for router in modules(engine):
        if isinstance(router, TopKRouter):
            found[f"model.layers.{router.layer_number - 1}.mlp.gate.weight"] = router.weight.main_grad.clone()
    return found


def train(model, layout, inputs, dynamic=False, **settings):
    with built(model, layout, **settings) as engine:
        stock_keys = [list(chunk.state_dict()) for chunk in engine.module]
        engine.peft_cls = types.SimpleNamespace(disable_adapter=contextlib.nullcontext)  # LoRA needs Megatron-Bridge
        handle = install(engine, BOTH if layout else HEAD, layout, is_reference=False)
        result = {"stock_keys": stock_keys, "keys": [list(chunk.state_dict()) for chunk in engine.module]}

        def record(name, **changes):
            result[name] = observe(engine, batch(inputs, dynamic=dynamic, **changes)) | {"counts": handle.drain()}

        with engine.disable_adapter():
            record("reference")
        record("no routes", routed_experts=[torch.full_like(rows, -1) for rows in inputs["routed_experts"]])
        as_bytes = [torch.full(rows.shape, 255, dtype=torch.uint8) for rows in inputs["routed_experts"]]
        record("no routes in uint8", routed_experts=as_bytes)
        record("scored")
        result["queued"] = set()

        def loss(**arguments):
            queues = (replay.replay_backward_list for replay in RouterReplay.router_instances)
            result["queued"] |= {routes.element_size() for queue in queues for routes in queue}
            return summed_log_probs(**arguments)

        with engine.train_mode():
            output = engine.forward_backward_batch(batch(inputs, dynamic=dynamic), loss)
            result["trained"] = {"log_probs": log_probs(output), "counts": handle.drain()}
            result["gradients"] = gradients(engine)
            engine.optimizer_step()
        record("updated")
    return result


def reference_policy(layout, inputs):
    with built("moe", layout, "disabled", forward_only=True, tensor_model_parallel_size=2) as engine:
        stock = observe(engine, batch(inputs))
        handle = install(engine, BOTH, layout, is_reference=True)
        return {"stock": stock, "installed": observe(engine, batch(inputs)), "counts": handle.drain()}


def refusals(layout, inputs):
    messages = {}

    def attempt(name, after=lambda engine: None, routes=layout, changes=None, **settings):
        with built("moe", layout, **settings) as engine:
            try:
                install(engine, BOTH, routes, is_reference=False)
                after(engine)
                score(engine, batch(inputs, **changes or {}))
            except TimError as error:
                messages[name] = str(error)

    def round_logits(engine):
        unwrap_model(engine.module[0]).register_forward_hook(lambda _, args, logits: logits.bfloat16())

    def skip_replay(engine):
        next(module for module in modules(engine) if isinstance(module, TopKRouter)).router_replay = None

    def recompute_twice(engine):
        def again(router, args, _):
            if torch.is_grad_enabled():
                router.forward(*args)

        next(module for module in modules(engine) if isinstance(module, TopKRouter)).register_forward_hook(again)
        engine.forward_backward_batch(batch(inputs), summed_log_probs)

    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    attempt("nothing wrong")
    attempt("recomputed twice", recompute_twice, transformer=recompute)
    attempt("replay off in veRL", mode="disabled")
    attempt("no sequence parallelism", tensor_model_parallel_size=2, transformer={"sequence_parallel": False})
    attempt("token dropping", transformer={"moe_expert_capacity_factor": 1.0})
    attempt("other top-k", transformer={"moe_router_topk": layout.top_k + 1})
    attempt("no layout", routes=None)
    attempt("no routes", changes={"routed_experts": None})
    attempt("sinkhorn", transformer={"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0})
    attempt("later engine", lambda _: apply_router_replay_patch())
    attempt("fused router", skip_replay)
    attempt("rounded logits", round_logits)
    return messages


def main(rank):
    from tests.engines.programs import megatron_methods  # which uses this module

    dist.init_process_group("gloo", Path("rendezvous").absolute().as_uri(), rank=rank, world_size=2)
    cases, layout, inputs = torch.load("input.pt")
    layout = RouteLayout(**layout)
    results = {
        name: train(model, layout if model == "moe" else None, inputs, **settings)
        for name, (model, settings) in cases.items()
    }
    results |= {"reference policy": reference_policy(layout, inputs), "refusals": refusals(layout, inputs)}
    methods, draws = torch.load("methods.pt")
    for name, (model, settings) in methods.items():
        results[name] = megatron_methods.run(model, layout if model == "moe" else None, inputs, draws, **settings)
    torch.save(results, f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")  # the ranks share the imports
