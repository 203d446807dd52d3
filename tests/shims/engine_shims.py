"""The shims of vLLM and SGLang, each under the module whose import installs it."""

import os

SHIMS = {
    "vllm.platforms": "cpu_vllm_platform",
    "vllm.triton_utils.importing": "cpu_vllm_triton",
    "vllm.v1.worker.cpu_worker": "cpu_vllm_kernels",
    "vllm.distributed.kv_transfer.kv_connector.utils": "cpu_vllm_transfer",
    "vllm.model_executor.models.utils": "verl_vllm_adapter",
    "verl.workers.rollout.sglang_rollout.utils": "verl_sglang_adapter",
    "sglang.srt.speculative.draft_utils": "cpu_sglang_drafts",
    "sglang.srt.mem_cache.memory_pool": "cpu_sglang_offload",
    "vllm.model_executor.layers.logits_processor": "logit_rows",
    "vllm.lora.layers.logits_processor": "logit_rows",
    "sglang.srt.layers.logits_processor": "logit_rows",
    "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention": "cpu_delta_net",
    "sglang.srt.layers.attention.linear": "cpu_delta_net",
    "sglang.srt.layers.attention.fla.layernorm_gated": "cpu_delta_net",
    "sglang.srt.layers.elementwise": "cpu_delta_net",
    "sglang.srt.server_args": "cpu_delta_net",
    "sglang.kernels": "cpu_sglang_kernels",
    "sglang.srt.state_capturer.base": "cpu_sglang",
}
if os.environ.get("TIM_TEST_GPU_LIKE") == "vllm":
    SHIMS |= {"vllm.platforms.cpu": "gpu_vllm_compile", "vllm.v1.worker.cpu_worker": "gpu_vllm_worker"}
if os.environ.get("TIM_TEST_GPU_LIKE") == "sglang":
    SHIMS |= {
        "sglang.srt.utils.torch_memory_saver_adapter": "gpu_sglang_memory",
        "sglang.srt.model_executor.model_runner": "gpu_sglang_graphs",
        "sglang.srt.state_capturer.routed_experts": "gpu_sglang_overlap",
    }
if "TIM_TEST_ENGINE_FAULTS" in os.environ:
    SHIMS |= dict.fromkeys(
        ("verl.workers.rollout.vllm_rollout.utils", "sglang.srt.managers.tp_worker"), "engine_faults"
    )
if "TIM_TEST_SERVED_STEPS" in os.environ:
    SHIMS |= dict.fromkeys(("tim_plugin.serve.model", "vllm.v1.core.sched.scheduler"), "served_steps")
if "CALL_FAULTS" in os.environ:
    SHIMS["tim_adapters.sglang.weights"] = "sglang_call_faults"
if "TIM_TEST_DP_ATTENTION" in os.environ:
    SHIMS |= dict.fromkeys(
        ("sglang.srt.layers.dp_attention", "sglang.srt.layers.attention.base_attn_backend"), "cpu_sglang_dp_attention"
    )
