"""What each engine needs, beyond a user's launch line, to run on a CPU."""

from dataclasses import dataclass, field, replace
from typing import Any

_ROLLOUT = "actor_rollout_ref.rollout"
_SERVER = {
    f"{_ROLLOUT}.load_format": "dummy",  # so that only veRL's sync can give the engine the model
    f"{_ROLLOUT}.enforce_eager": True,
    f"{_ROLLOUT}.max_num_seqs": 64,
    f"{_ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 4,
}


@dataclass(frozen=True)
class Stack:
    packages: tuple[str, ...]  # folders made by install.sh
    settings: dict[str, Any]
    environment: dict[str, str] = field(default_factory=dict)
    removed: tuple[str, ...] = ()  # settings of +tim_platform=cpu that do not apply


VLLM = Stack(
    ("vllm", "serving"),
    {
        **_SERVER,
        f"{_ROLLOUT}.name": "vllm",
        f"{_ROLLOUT}.max_num_batched_tokens": 256,
        f"+{_ROLLOUT}.enable_sleep_mode": False,  # CUDA's allocator; veRL still sends the engine to sleep and wakes it
        f"+{_ROLLOUT}.engine_kwargs.vllm.block_size": 32,
        f"+{_ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes": 16 << 20,
        f"+{_ROLLOUT}.engine_kwargs.vllm.compilation_config.custom_ops": ["none"],
    },
    {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
)
# vLLM as veRL starts it on a GPU: compiled, with a sleep that frees memory, and with decode steps that replay a graph.
# `tests.engines.events` reads what it did.
GPU_LIKE_VLLM = replace(
    VLLM,
    settings=VLLM.settings
    | {f"{_ROLLOUT}.enforce_eager": False, f"{_ROLLOUT}.max_num_seqs": 16, f"+{_ROLLOUT}.enable_sleep_mode": True},
    environment=VLLM.environment | {"TIM_TEST_GPU_LIKE": "vllm"},
)

SGLANG_ARGUMENTS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "enable_memory_saver": False,
    "max_total_tokens": 4096,
    "chunked_prefill_size": 256,
}
_SGLANG_ON_CPU = {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_USE_CPU_ENGINE": "1"}
SGLANG = Stack(
    ("sglang", "serving"),
    {
        **_SERVER,
        f"{_ROLLOUT}.name": "sglang",
        **{f"+{_ROLLOUT}.engine_kwargs.sglang.{name}": value for name, value in SGLANG_ARGUMENTS.items()},
    },
    # Before 1.0, SGLang derives an unused gRPC port by adding 10,000 to its own, and fails if that is too high.
    _SGLANG_ON_CPU | {"SGLANG_GRPC_PORT": "50051"},
)
# SGLang with what will run of its GPU defaults: the overlap schedule, a memory saver that frees, and replayed decoding.
GPU_LIKE_SGLANG = replace(
    SGLANG,
    settings=SGLANG.settings
    | {
        f"+{_ROLLOUT}.engine_kwargs.sglang.disable_overlap_schedule": False,
        f"+{_ROLLOUT}.engine_kwargs.sglang.enable_memory_saver": True,
    },
    environment=SGLANG.environment | {"TIM_TEST_GPU_LIKE": "sglang"},
)

# Triton's interpreter runs the kernels for which an engine has no fallback. The list is SGLang's version of Triton.
TRITON = Stack(("triton",), {}, {"TRITON_INTERPRET": "1"})
# SGLang otherwise wants a NUMA node for each rank.
TWO_CORES = Stack((), {}, {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"})
# What carries the KV cache from a prefill server to a decode server.
NIXL = Stack(("nixl",), {}, {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"})
MOONCAKE = Stack(("mooncake",), {}, {"MC_FORCE_TCP": "1", "MC_TCP_BIND_ADDRESS": "127.0.0.1"})


def _version(stack: Stack, name: str, *extras: str, **environment: str) -> Stack:
    """The list `name` comes first on the path, so it needs only what differs from CI's."""
    return replace(stack, packages=(name, *extras, *stack.packages), environment=stack.environment | environment)


NEWEST_TRANSFORMERS = "transformers-5.27.1"
ENGINES = {
    "vllm": VLLM,
    "vllm-0.36.0": _version(VLLM, "vllm-0.36.0", NEWEST_TRANSFORMERS, "triton", **TRITON.environment),
    "sglang-0.5.12": _version(SGLANG, "sglang-0.5.12"),
    "sglang": SGLANG,
    "sglang-0.5.19": _version(SGLANG, "sglang-0.5.19"),  # the last that veRL 0.9.1 starts
    "sglang-1.0.1": _version(replace(SGLANG, environment=_SGLANG_ON_CPU), "sglang-1.0.1", NEWEST_TRANSFORMERS),
}

TRL = Stack(("trl",), {})
TRL_1_20 = Stack(("trl-1.20.0",), {})
VEOMNI = Stack(("veomni",), {})
VISION = Stack(("vision",), {})
