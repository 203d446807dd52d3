"""Builds SGLang's model class as one rank of several would, in this process."""

import contextlib
import copy
from unittest import mock

import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.update_config import adjust_config_with_unaligned_cpu_tp
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel, parallel_state
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe import utils as moe_utils
from sglang.srt.layers.quantization import unquant
from sglang.srt.model_loader.loader import _get_quantization_config, _initialize_model
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.glm4_moe import Glm4MoeGate
from sglang.srt.server_args import ServerArgs, set_global_server_args_for_scheduler

from tests.engines.stacks import SGLANG_ARGUMENTS


class Rank:
    def __init__(self, folder, rank, ranks):
        options = SGLANG_ARGUMENTS | {"attention_backend": "intel_amx"}  # gpt-oss insists; no forward pass runs
        self.arguments = ServerArgs(str(folder), dtype="bfloat16", skip_tokenizer_init=True, **options)
        self.arguments.tp_size, self.place = ranks, (rank, ranks)
        self.config, loading = ModelConfig.from_server_args(self.arguments), LoadConfig()
        self.config = adjust_config_with_unaligned_cpu_tp(self.config, loading, 1)  # with no padding, as on a GPU
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{folder.absolute()}/store", 0, "gloo")
            initialize_model_parallel()
            # With one process, every group is the same object.
            parallel_state._TP = parallel_state._ATTN_TP = parallel_state._MOE_TP = copy.copy(parallel_state._TP)
        with self._in_place():
            self.model = _initialize_model(self.config, loading, _get_quantization_config(self.config, loading))

    @classmethod
    def with_triton_kernel(cls, *place):
        """It holds experts as [inputs, outputs]. The kernel's package is not installed, and is not run."""
        backend = mock.patch.object(moe_utils, "MOE_RUNNER_BACKEND", moe_utils.MoeRunnerBackend.TRITON_KERNELS)
        with backend, mock.patch.object(unquant, "MoeRunner"):
            rank = cls(*place)
        layers = [layer for layer in rank.model.modules() if hasattr(layer, "w13_weight")]
        assert all(layer.use_triton_kernels for layer in layers)
        for layer in layers:
            layer.use_padded_loading = False  # as on a GPU; the CPU's way does not transpose
        return rank

    def load(self, weights):
        """As `update_weights_from_tensor` does."""
        with self._in_place():
            self.model.load_weights(weights)

    @torch.no_grad()
    def warm_up(self):
        """Of a forward pass, what leaves copies behind."""
        for module in self.model.modules():
            if isinstance(module, Glm4MoeGate):
                module(torch.ones_like(module.weight))

    def load_for_cutlass(self, weights):
        for layer in self.model.modules():
            if hasattr(layer, "w13_weight"):
                layer.quant_method.use_flashinfer_cutlass = True
        self.load(weights)

    @contextlib.contextmanager
    def _in_place(self):
        parallel_state._TP.rank_in_group, parallel_state._TP.world_size = self.place
        set_global_server_args_for_scheduler(self.arguments)
        initialize_dp_attention(self.arguments, self.config)
        with set_default_torch_dtype(torch.bfloat16):
            yield
