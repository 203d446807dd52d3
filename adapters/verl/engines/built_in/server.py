"""The Ray actor that serves the built-in engine to veRL's agent loops."""

import asyncio
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import HFModelConfig, RolloutConfig
from verl.workers.rollout.replica import TokenOutput

from tim_adapters.verl import compat
from tim_adapters.verl.fields import BUILT_IN, SETS_FIELD, TOP_FIELD
from tim_plugin import TimError, make_exact, self_test, use_fp32_lm_head
from tim_plugin.align.router import use_fp32_router
from tim_plugin.data.set_codec import encode_sets, encode_top
from tim_plugin.doctor.live.models import ModelEngine
from tim_plugin.engine.runner import affordable_tokens, can_page
from tim_plugin.engine.sampler import Sampling
from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.engine.selftest import TracedRollout, enable_graphs
from tim_plugin.engine.serving import ServingLoop
from tim_plugin.engine.weights import WeightLoader
from tim_plugin.exact.deltanet import is_hybrid
from tim_plugin.guard.weights.fingerprints import Fingerprint, of_engine
from tim_plugin.hf.loading import load_model
from tim_plugin.hf.structure import stop_ids

# A step's requests arrive one by one. A batch starts once none has come for this long.
_GATHER_SECONDS = 0.05
_SAMPLING_KEYS = {"temperature", "top_p", "top_k", "max_tokens", "max_new_tokens", "logprobs", "seed", "ignore_eos"}


class RolloutServer:
    def __init__(
        self, config: RolloutConfig, model_config: HFModelConfig, replica_rank: int, device: str = "cpu"
    ) -> None:
        self.config = config
        self.replica_rank = replica_rank
        model_config = omega_conf_to_dataclass(model_config)
        dtype = getattr(torch, config.dtype)
        trusted = model_config.trust_remote_code
        hf_config = model_config.hf_config
        # As the trainer has it, whose sync sends the tower too.
        with_tower = is_hybrid(hf_config) and hasattr(hf_config, "vision_config")
        if "dummy" in config.load_format:  # random until veRL's first sync
            auto_class = AutoModelForImageTextToText if with_tower else AutoModelForCausalLM
            model = auto_class.from_config(hf_config, dtype=dtype, trust_remote_code=trusted)
        else:
            model = load_model(model_config.local_path, dtype, "cpu", trusted, with_tower, config=hf_config)
        options = config.engine_kwargs.get(BUILT_IN) or {}
        # For a drill: the first delivery of this version is dropped, and the engine still reports it as loaded.
        self._lost_version = options.get("lose_sync")
        if options.get("exact"):
            make_exact(model)
        self._stages = [
            device if device == "cpu" else f"{device}:{index}" for index in range(config.pipeline_model_parallel_size)
        ]
        if len(self._stages) == 1:
            model.to(device)
        if can_page(model):
            cache_tokens = affordable_tokens(model, self._stages, config.gpu_memory_utilization)
        else:
            cache_tokens = None
        self.scheduler = Scheduler(
            model.eval(),
            config.max_num_seqs,
            routing_replay=config.enable_rollout_routing_replay,
            max_step_tokens=config.max_num_batched_tokens,
            cache_tokens=cache_tokens,
            share_prefixes=config.enable_prefix_caching,
            stages=self._stages,
        )
        self.loader = WeightLoader(model, config.quantization)
        self.loader.load(list(model.state_dict().items()))  # under LoRA, the base weights may never be sent
        self.stop_ids = stop_ids(model_config.hf_config, model_config.generation_config)
        self.version: int | None = None
        self._seen: Counter[tuple[int, ...]] = Counter()
        self._adapter: list[tuple[str, Tensor]] = []
        self._loop = ServingLoop(self.scheduler, _GATHER_SECONDS)
        self._paused = self._rejecting = False

    async def align(self, fp32_lm_head: bool, fp32_router: bool, sampling_replay: bool, top_log_probs: int) -> None:
        if fp32_lm_head:
            use_fp32_lm_head(self.scheduler.model)
        if fp32_router:
            use_fp32_router(self.scheduler.model)
        self.scheduler.records_sets = sampling_replay
        self.scheduler.records_top = top_log_probs

    async def self_test(self, buffers: dict[str, Tensor]) -> tuple[TracedRollout, bool]:
        """Runs it with the trainer's `buffers`. Also says whether decoding now runs as a CUDA graph."""
        model = self.scheduler.model
        for name, own in list(model.named_buffers()):
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, buffers.get(name, own).to(own.device, copy=True))
        evidence = self_test(model, self._stages)
        wants_graphs = model.device.type == "cuda" and not self.config.enforce_eager
        return evidence, wants_graphs and enable_graphs(self.scheduler, evidence)

    async def load_weights(
        self, tensors: list[tuple[str, Tensor]], version: int | None, adapter_config: dict[str, Any] | None
    ) -> None:
        await self._loop.abort()  # a KV cache must not outlive its weights
        if version is not None and version == self._lost_version:
            self._lost_version = None
        elif adapter_config is None:
            self.loader.load(tensors)
        else:
            self.loader.load_adapter(tensors, adapter_config)
            self._adapter = tensors  # the model keeps it in hooks, where it cannot be read
            self.scheduler.runner.free_memory()  # a CUDA graph would go on reading the old adapter
        self.version = version
        self._seen.clear()

    async def fingerprint(self) -> Fingerprint:
        return of_engine(self.scheduler.model, self._adapter)

    async def diagnose(self, method: str, *args: object) -> tuple[object, int | None]:
        """Returns a call of `ModelEngine`, and the version of the weights that answered it."""
        call = getattr(ModelEngine(self.scheduler.model), method)
        return await self._loop.between_steps(lambda: (call(*args), self.version))

    async def generate(
        self, request_id: str, prompt_ids: list[int], sampling_params: dict[str, Any], **media: object
    ) -> TokenOutput:
        if any(media.get(kind) for kind in ("image_data", "video_data", "audio_data")):
            raise TimError("the built-in engine takes text only")
        while self._paused and not self._rejecting:
            await asyncio.sleep(_GATHER_SECONDS)
        version = self.version
        request = self._request(prompt_ids, sampling_params)
        stop_reason = "aborted"
        if not self._paused and await self._loop.complete(request):
            stop_reason = "completed"
        extra_fields: dict[str, object] = {"global_steps": version}
        if sets := request.sampling_sets:
            extra_fields[SETS_FIELD] = encode_sets(sets[len(prompt_ids) :])
        if top := request.top_log_probs:
            extra_fields[TOP_FIELD] = encode_top(top[len(prompt_ids) :])
        routes = request.routes
        return TokenOutput(
            token_ids=request.token_ids,
            log_probs=request.log_probs if sampling_params.get("logprobs") else None,
            stop_reason=stop_reason,
            routed_experts=None if routes is None else routes[:-1].numpy(),  # as vLLM: none for the last token
            extra_fields=extra_fields,
        )

    def _request(self, prompt_ids: list[int], params: dict[str, Any]) -> Request:
        for key, value in params.items():
            if key not in _SAMPLING_KEYS and (key, value) != ("repetition_penalty", 1.0):
                raise TimError(f"the built-in engine does not support the sampling parameter {key}={value!r}")
        config = self.config
        room = min(config.response_length, config.prompt_length + config.response_length - len(prompt_ids))
        # The nth request for a prompt gets the same numbers in every run, in whatever order requests arrive.
        self._seen[tuple(prompt_ids)] += 1
        base = compat.rollout_seed(config)
        seed = f"{base}/{self.replica_rank}/{self.version}/{prompt_ids}/{self._seen[tuple(prompt_ids)]}"
        return Request(
            prompt_ids=list(prompt_ids),
            max_new_tokens=max(1, params.get("max_tokens", params.get("max_new_tokens", room))),
            sampling=Sampling(params.get("temperature", 1.0), params.get("top_p", 1.0), params.get("top_k", 0)),
            seed=params.get("seed", seed),
            stop_ids=() if params.get("ignore_eos", config.ignore_eos) else self.stop_ids,
        )

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Return what has been sampled so far. Later requests wait for `resume_generation`, or are sent back."""
        self._paused = True
        self._rejecting = reject_request
        await self._loop.abort()

    async def resume_generation(self) -> None:
        self._paused = self._rejecting = False

    async def sleep(self, **_: object) -> None:
        """Give the KV cache's memory to the trainer. The weights stay."""
        if not self._loop.busy:
            self.scheduler.runner.free_memory()
            torch.cuda.empty_cache()

    async def wake_up(self, **_: object) -> None:
        """The cache grows back as requests need it, and none of it outlives them."""

    release_kv_cache = sleep
    clear_kv_cache = resume_kv_cache = wake_up
