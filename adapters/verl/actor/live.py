"""A live diagnosis in a training worker: veRL's own forward pass, on rows that the driver hands to every rank."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_torch_device

from tim_adapters.verl import compat
from tim_adapters.verl.actor.alignment import features_of
from tim_adapters.verl.actor.fsdp_recovery import FsdpRecovery
from tim_adapters.verl.fields import SETS_FIELD
from tim_plugin.data.routes import RouteLayout
from tim_plugin.doctor.live.in_trainer import RankScorer
from tim_plugin.doctor.live.models import plain_head, project
from tim_plugin.doctor.live.sides import Job, Line, Scores
from tim_plugin.errors import TimError, describe
from tim_plugin.hf.settings import Settings


class RankReply(NamedTuple):
    """A rank's answer, its `refusal` or its `error`. After an error, it `is_intact` if it can still train."""

    answer: Any = None
    refusal: str | None = None
    error: str | None = None
    is_intact: bool = True


class Parallelism(Protocol):
    """Describes how one kind of backend spreads a model over its ranks."""

    chunks: Sequence[nn.Module]
    # The number of micro-batches has to be a multiple of this.
    micro_batches: int = 1

    def positions(self, count: int) -> Tensor:
        """Returns the positions of the `count` tokens of a single row that this rank's layers see."""

    def project(self, hidden: Tensor) -> tuple[int, Tensor] | None:
        """Returns this rank's part of the vocabulary by its number, and the head's outputs for it."""

    def one_job(self) -> AbstractContextManager[object]:
        """Wraps a job's passes. It raises any error of theirs, and puts back what a pass that fails leaves behind."""

    def one_pass(self) -> AbstractContextManager[object]:
        """Wraps each pass.

        It may hold an error back, for this rank to keep in step with the others until the job ends.
        """
        return nullcontext()

    def is_intact(self) -> bool:
        """This is asked after an error."""

    def settings(self) -> Settings:
        """Returns them under the names of a Hugging Face config, where the model has none."""
        return {}

    def random_state_kept(self) -> AbstractContextManager[object]:
        """Keeps the state of any generator besides torch's own."""
        return nullcontext()


class _PassError(Exception):
    """Holds the description of a forward pass's first error."""


class Fsdp(Parallelism):
    def __init__(self, process: Any, backend: Any) -> None:
        self.chunks = [backend.module]
        self._process = process
        self._backend = backend
        self._recovery: FsdpRecovery | None = None

    @contextmanager
    def one_job(self) -> Iterator[None]:
        backend = self._backend
        # VeOmni's layers may exchange tokens between experts.
        layers_communicate = backend.use_ulysses_sp or backend.engine_config.strategy not in ("fsdp", "fsdp2")
        self._recovery = recovery = FsdpRecovery(backend.module, layers_communicate)
        try:
            with recovery.attached(), features_of(self._process).excused_when(lambda: bool(recovery.error)):
                yield
        except Exception:
            if not recovery.error:
                raise
        if recovery.error:
            raise _PassError(recovery.error)

    def one_pass(self) -> AbstractContextManager[object]:
        assert self._recovery
        return self._recovery.one_pass()

    def is_intact(self) -> bool:
        return self._recovery is None or self._recovery.is_intact

    def positions(self, count: int) -> Tensor:
        group = getattr(self._backend, "ulysses_parallel_group", None)
        return torch.arange(count) + count * (torch.distributed.get_rank(group) if group else 0)

    def project(self, hidden: Tensor) -> tuple[int, Tensor] | None:
        head = plain_head(self._backend.module)
        with _gathered(self._backend.module, head):
            weight, bias = (
                getattr(tensor, "full_tensor", lambda tensor=tensor: tensor)() for tensor in (head.weight, head.bias)
            )
            if torch.distributed.get_rank() == 0:
                return (0, project(hidden, weight, bias))
            return None


@contextmanager
def _gathered(model: nn.Module, head: nn.Module) -> Iterator[None]:
    """FSDP1 holds a weight whole only inside its owner's forward pass, or on request."""
    from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp1

    owners = [module for module in model.modules() if isinstance(module, Fsdp1) and head in module.modules()]
    with Fsdp1.summon_full_params(owners[-1], recurse=False, writeback=False) if owners else nullcontext():
        yield


class Worker:
    """Only the first copy of the model answers. The others run too, since they share its collectives."""

    def __init__(self, process: Any, layout: RouteLayout | None) -> None:
        self._backend = compat.backends(process, "actor")[0]
        self._layout = layout
        self._parts: Parallelism
        if self._backend.engine_config.strategy == "megatron":
            from tim_adapters.verl.actor.megatron_live import Megatron

            self._parts = Megatron(self._backend)
        else:
            self._parts = Fsdp(process, self._backend)
        splits_rows = getattr(self._backend, "use_ulysses_sp", False)
        self._scorer = RankScorer(self._parts.chunks, self._forward, self._parts.positions, splits_rows)

    def settings(self) -> Settings:
        with self._backend.eval_mode():
            return self._parts.settings() | self._scorer.settings()

    def run(self, job: Job) -> Scores | None:
        with self._backend.eval_mode(), self._parts.random_state_kept(), self._parts.one_job():
            scores = self._scorer.run(job)
        return scores if self._backend.get_data_parallel_rank() == 0 else None

    @torch.no_grad()
    def project(self, hidden: Tensor) -> tuple[int, Tensor] | None:
        with self._backend.eval_mode():
            return self._parts.project(hidden)

    def is_intact(self) -> bool:
        return self._parts.is_intact()

    def _forward(self, lines: Sequence[Line], job: Job) -> list[Tensor]:
        """Runs in micro-batches no larger than the recompute's."""
        config = self._backend.engine_config
        size = config.infer_micro_batch_size_per_gpu
        if config.use_dynamic_bsz or not size:
            size = (config.infer_max_token_len_per_gpu or 0) // max(len(line.ids) for line in lines)
        size = max(min(size, len(lines)), 1)
        multiple = size * self._parts.micro_batches
        rows = [lines[index % len(lines)] for index in range(math.ceil(len(lines) / multiple) * multiple)]
        log_probs = []
        for start in range(0, len(rows), multiple):
            part = rows[start : start + multiple]
            scores = [torch.zeros(len(row.ids)) for row in part]  # stands in if the pass fails
            with self._parts.one_pass():
                scores = self._score(part, job, size)
            log_probs += scores
        return log_probs[: len(lines)]

    def _score(self, rows: Sequence[Line], job: Job, size: int) -> list[Tensor]:
        config = self._backend.engine_config
        model = self._backend.model_config

        def nested(parts: list[Tensor]) -> Tensor:
            return torch.nested.as_nested_tensor(parts, layout=torch.jagged)

        positions = [torch.arange(len(row.ids)) for row in rows]
        fields = {
            "input_ids": nested([row.ids for row in rows]),
            "position_ids": compat.text_positions(positions, model.hf_config),
            "response_mask": nested([torch.ones_like(row.ids[1:]) for row in rows]),
            # As in the rows that pad a batch, which are scored over the whole vocabulary.
            "loss_mask": nested([torch.zeros_like(row.ids[1:]) for row in rows]),
            SETS_FIELD: [""] * len(rows),
        }
        if layout := self._layout:
            shape = len(layout.moe_layers), layout.top_k
            routes = (torch.full((len(row.ids), *shape), -1) if row.routes is None else row.routes for row in rows)
            fields["routed_experts"] = nested([row.short() for row in routes])
        options = {
            "temperature": job.temperature,
            "use_dynamic_bsz": False,
            "micro_batch_size_per_gpu": size,
            "use_remove_padding": model.get("use_remove_padding", False),
            "use_fused_kernels": config.use_fused_kernels,
        }
        output = self._backend.infer_batch(tu.get_tensordict(fields, options), loss_function=None)
        if not self._backend.is_mp_src_rank_with_outputs():
            return []
        # veRL's entry i is the log-prob of token i + 1.
        return [row.float().cpu().roll(1) for row in output["model_output"]["log_probs"].unbind()]


def call(process: Any, layout: RouteLayout | None, method: str, *args: object) -> RankReply:
    """A rank replies only once its device is done, so if all reply, none is waiting in a collective."""
    try:
        if not hasattr(process, "tim_live") or process.tim_live._layout != layout:
            process.tim_live = Worker(process, layout)
        reply = RankReply(getattr(process.tim_live, method)(*args))
    except TimError as error:
        reply = RankReply(refusal=str(error))
    except Exception as error:
        reason = str(error) if isinstance(error, _PassError) else describe(error)
        reply = RankReply(error=reason, is_intact=not hasattr(process, "tim_live") or process.tim_live.is_intact())
    get_torch_device().synchronize()
    return reply
