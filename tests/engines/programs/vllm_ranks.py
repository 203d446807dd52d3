"""Builds vLLM's model class as one rank of several would, in this process."""

import contextlib

import torch
import vllm.v1.worker.cpu_worker  # noqa: F401  (for its shim)
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group, init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.oracle.unquantized import (
    UnquantizedMoeBackend,
    convert_to_unquantized_kernel_format,
)
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.model_executor.models import gpt_oss, registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla.prefill import flash_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum

registry._run_in_subprocess = lambda inspect: inspect()  # which saves importing vLLM again for each class
# vLLM 0.24 looks for gpt-oss's unquantised experts where they no longer are.
_suffixes = gpt_oss.GptOssForCausalLM.hf_to_vllm_mapper.orig_to_new_suffix
_suffixes |= {old: f".routed_experts{new}" for old, new in _suffixes.items() if new.startswith(".w")}
utils.dispatch_cpu_unquantized_gemm = lambda *_, **__: None  # which leaves the weights as a GPU holds them
# No forward pass runs here, so the GPU's kernels only have to exist.
torch.ops._C.gelu_tanh_and_mul = flash_attn.flash_attn_varlen_func = flash_attn.get_flash_attn_version = dict
linear.choose_scaled_mm_linear_kernel = lambda *_, **__: linear.TritonFp8BlockScaledMMKernel
linear.TritonFp8BlockScaledMMKernel.is_supported = staticmethod(lambda *_: (True, None))
fp8.select_fp8_moe_backend = lambda **_: (fp8.Fp8MoeBackend.TRITON, None)
fp8.Fp8MoEMethod._setup_kernel = lambda *_: None
type(current_platform).get_attn_backend_cls = staticmethod(
    lambda _, attn_selector_config, **__: AttentionBackendEnum[
        "TRITON_MLA" if attn_selector_config.use_mla else "CPU_ATTN"
    ].get_path()
)


class Rank:
    def __init__(self, folder, rank, ranks):
        options = {"dtype": "bfloat16", "enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": 128}
        self.config = EngineArgs(
            str(folder), tensor_parallel_size=ranks, compilation_config={"custom_ops": ["none"]}, **options
        ).create_engine_config()
        self.place = rank, ranks
        if not torch.distributed.is_initialized():
            with set_current_vllm_config(VllmConfig()):
                init_distributed_environment(1, 0, f"file://{folder.absolute()}/store", 0, "gloo")
                initialize_model_parallel()
        with self._in_place():
            self.model = initialize_model(self.config)

    def load(self, weights):
        """As veRL's worker extension does."""
        with self._in_place():
            self.model.load_weights(weights)
            process_weights_after_loading(self.model, self.config.model_config, torch.device("cpu"))

    def warm_up(self):
        """Of a forward pass, what leaves copies behind. vLLM merges the two routers where it fuses a shared expert."""
        for block in self.model.modules():
            if getattr(block, "shared_expert_gate", None) and hasattr(block, "experts"):
                block.experts.gate = block.gate
                block.experts.shared_expert_gate = block.shared_expert_gate
                block.experts._maybe_fuse_gate_weights()

    def load_for_cutlass(self, weights):
        self.load(weights)
        backend = UnquantizedMoeBackend.FLASHINFER_CUTLASS
        for layer in self.model.modules():
            if hasattr(layer, "w13_weight"):
                layer.quant_method.unquantized_backend = backend
                w13, w2 = convert_to_unquantized_kernel_format(backend, layer, layer.w13_weight, layer.w2_weight)
                layer.w13_weight.copy_(w13)
                layer.w2_weight.copy_(w2)

    @contextlib.contextmanager
    def _in_place(self):
        get_tp_group().rank_in_group, get_tp_group().world_size = self.place
        with set_current_vllm_config(self.config), set_default_torch_dtype(torch.bfloat16):
            yield
