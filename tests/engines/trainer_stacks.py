"""What veRL's training backends need, beyond a user's launch line, to run with no GPU."""

from tests.engines.stacks import Stack

_MEGATRON = "actor_rollout_ref.actor.megatron"

# For a program that builds a backend by itself. veRL then runs on its own CUDA platform. See tests/simulated_gpu.
SIMULATED_GPU = Stack((), {}, {"TIM_TEST_SIMULATED_GPU": "1", "VERL_PLATFORM": "nvidia", "TRITON_INTERPRET": "1"})

# What Megatron-Bridge turns on that only Transformer Engine or a GPU has.
GPU_FUSIONS = ("moe_permute_fusion", "gradient_accumulation_fusion", "apply_rope_fusion", "moe_shared_expert_overlap")
MEGATRON = Stack(
    ("megatron",),
    {
        "model_engine": "megatron",
        "actor_rollout_ref.actor.strategy": "megatron",
        "actor_rollout_ref.model.use_remove_padding": True,
        **{f"+{_MEGATRON}.override_transformer_config.{name}": False for name in GPU_FUSIONS},
        # The backward pass then runs the routers again, and has to find the same routes.
        f"{_MEGATRON}.override_transformer_config.recompute_granularity": "full",
        f"{_MEGATRON}.override_transformer_config.recompute_method": "uniform",
        f"{_MEGATRON}.override_transformer_config.recompute_num_layers": 1,
    },
    {"VERL_ENGINE_DEVICE": "cuda"},  # the only key under which veRL registers this engine
    ("actor_rollout_ref.actor.fsdp_config", "actor_rollout_ref.ref.fsdp_config"),
)

# Launch lines for fixtures/verl_worker.py, in which @ stands for `actor_rollout_ref.`.
TRANSFORMER = "@actor.megatron.override_transformer_config"
FSDP1_LINE = "@actor.strategy=fsdp"
FSDP2_LINE = "@actor.strategy=fsdp2"
MEGATRON_LINE = " ".join(["model_engine=megatron", *(f"+{TRANSFORMER}.{name}=false" for name in GPU_FUSIONS)])
RECOMPUTE_LINE = " ".join(
    f"{TRANSFORMER}.recompute_{setting}" for setting in ("granularity=full", "method=uniform", "num_layers=1")
)
