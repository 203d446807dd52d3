"""Where a Megatron backend keeps what a live diagnosis looks at."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import parallel_state as ranks
from megatron.core import tensor_parallel
from torch import Tensor
from verl.utils.megatron.router_replay_patch import RouterReplay
from verl.utils.megatron_utils import unwrap_model

from tim_adapters.verl.actor.live import Parallelism
from tim_plugin import TimError
from tim_plugin.doctor.live.models import project
from tim_plugin.hf.settings import Settings


class Megatron(Parallelism):
    def __init__(self, backend: Any) -> None:
        self._config = config = backend.tf_config
        self._shards_weights = getattr(backend.engine_config, "use_megatron_fsdp", False)
        self._has_failed = False
        self.chunks: Sequence[Any] = [getattr(chunk, "language_model", chunk) for chunk in unwrap_model(backend.module)]
        self.micro_batches = config.microbatch_group_size_per_vp_stage if len(self.chunks) > 1 else 1

    @contextmanager
    def one_job(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            # The next backward pass would replay the routes that are still queued.
            RouterReplay.clear_global_indices()
            RouterReplay.clear_global_router_replay_action()
            self._has_failed = True
            raise

    def is_intact(self) -> bool:
        """Megatron-FSDP's hooks keep a state for each pass, which nothing resets."""
        return not (self._has_failed and self._shards_weights)

    def positions(self, count: int) -> Tensor:
        """Context parallelism gives a rank two chunks, from either end. Sequence parallelism splits those again."""
        if self._config.sequence_parallel:
            parts = ranks.get_tensor_model_parallel_world_size()
        else:
            parts = 1
        chunks = 2 * ranks.get_context_parallel_world_size()
        rank = ranks.get_context_parallel_rank()
        own = torch.arange(count * parts)
        if chunks > 2:
            own = torch.arange(count * parts * chunks // 2).view(chunks, -1)[[rank, chunks - 1 - rank]].flatten()
        return own.view(parts, -1)[ranks.get_tensor_model_parallel_rank() % parts]

    def project(self, hidden: Tensor) -> tuple[int, Tensor] | None:
        chunk = self.chunks[-1]
        if not chunk.post_process:
            return None
        if not isinstance(chunk.output_layer, tensor_parallel.ColumnParallelLinear):
            raise TimError(f"the head is a {type(chunk.output_layer).__name__}, not a plain matrix")
        is_tied = chunk.share_embeddings_and_output_weights
        if is_tied:
            weight = chunk.shared_embedding_or_output_weight()
        else:
            weight = chunk.output_layer.weight
        if type(weight).__name__ == "DTensor":
            raise TimError("Megatron-FSDP shards the head")
        if ranks.get_data_parallel_rank(with_context_parallel=True):
            return None
        return ranks.get_tensor_model_parallel_rank(), project(hidden, weight, None)

    def settings(self) -> Settings:
        config = self._config
        model = self.chunks[0]
        found = {
            "rms_norm_eps": config.layernorm_epsilon,
            "rope_parameters.rope_theta": getattr(
                config if config.multi_latent_attention else model, "rotary_base", None
            ),
        }
        if config.num_moe_experts:
            found["num_experts_per_tok"] = config.moe_router_topk
            found["routed_scaling_factor"] = config.moe_router_topk_scaling_factor or 1.0
            if config.moe_router_score_function == "softmax":
                found["norm_topk_prob"] = not config.moe_router_pre_softmax
        return {key: value for key, value in found.items() if value is not None}

    @contextmanager
    def random_state_kept(self) -> Iterator[None]:
        tracker = tensor_parallel.get_cuda_rng_tracker()
        states = {
            name: state.clone() if isinstance(state, Tensor) else state.clone_state()
            for name, state in tracker.get_states().items()
        }
        try:
            yield
        finally:
            tracker.set_states(states)
