"""veRL's real training worker on a simulated GPU, with no Ray: built from a launch line, set up as by the driver."""

import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.multiprocessing
from omegaconf import OmegaConf
from verl.utils import tensordict_utils as tu
from verl.workers.engine_workers import ActorRolloutRefWorker

from tests.adapters.verl.configs import composed
from tests.simulated_gpu.collectives import init_process_group
from tim_adapters.verl import compat
from tim_adapters.verl.actor import alignment, loss
from tim_adapters.verl.engines.known import engine_named
from tim_adapters.verl.fields import SETS_FIELD, WEIGHTS_FIELD
from tim_adapters.verl.launch import prepare
from tim_adapters.verl.settings import Launch
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.set_codec import encode_sets
from tim_plugin.hf.routers import route_layout

_SHARED = (
    "+@model.override_config.attn_implementation=sdpa @model.use_remove_padding=true @actor.use_dynamic_bsz=true "
    "@actor.use_torch_compile=false @actor.optim.total_training_steps=9 @actor.optim.lr=1e-3 "
    "@rollout.tensor_model_parallel_size=1"
)
PROMPT = 2


def on_ranks(function, *args, ranks=2):
    """What `function(*args)` returns on each rank. The processes are new, since veRL patches classes for good."""
    import verl.models.mcore.bridge  # noqa: F401 (once, before the forks)

    with tempfile.TemporaryDirectory() as folder:
        arguments = (ranks, Path(folder), function, args)
        torch.multiprocessing.start_processes(_rank, arguments, ranks, start_method="fork")
        return [torch.load(Path(folder, str(rank)), "cpu", weights_only=False) for rank in range(ranks)]


def _rank(rank, ranks, folder, function, args):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    init_process_group(rank, ranks, folder / "rendezvous")
    torch.save(function(*args), folder / str(rank))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def nested(rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def launch_config(model, line):
    overrides = f"@model.path={Path(model).absolute()} {_SHARED} {line}"
    return composed(*overrides.replace("@", "actor_rollout_ref.").split())


class Trainer:
    """With no `+tim` in the line, it is stock veRL."""

    def __init__(self, model, line, has_reference=False):
        self.config = launch_config(model, line)
        self.tim = prepare(self.config) if "tim" in self.config else None
        self._launch = Launch(self.config, self.tim)
        self._engine = engine_named(self._launch.get("rollout.name"))
        self.replays_sets = bool(self.tim) and self._engine.records_sets(self._launch)
        self.layout = None
        if self.tim and self.tim.routing_replay:
            self.layout = route_layout(compat.model_skeleton(self.config))
        self.worker = ActorRolloutRefWorker(self.config.actor_rollout_ref, "actor")
        self.worker.role += "_ref" * has_reference  # veRL's own role with a reference would start an engine too
        self.worker.init_model()
        self.backend = self.worker.actor.engine
        self.process = SimpleNamespace(worker_dict={"actor": self.worker})

    @property
    def block(self):
        return OmegaConf.to_container(self.config.tim, resolve=True)

    def install(self):
        scheme = self._engine.scheme(self._launch) if self.tim.match_quantization else None
        loss.install(self.process, self.block)
        alignment.install(self.process, self.block, self.layout, self.replays_sets, scheme)

    def drain(self):
        return alignment.drain(self.process)

    def rows(self, lengths):
        """The fields of a batch. Each copy of the model gets other tokens."""
        random = torch.Generator().manual_seed(self.backend.get_data_parallel_rank())
        vocabulary = self.backend.model_config.hf_config.vocab_size
        ids = [torch.randint(2, vocabulary, (length,), generator=random) for length in lengths]
        sampled = [torch.ones(length - PROMPT, dtype=torch.long) for length in lengths]
        fields = {
            "input_ids": ids,
            "position_ids": [torch.arange(length) for length in lengths],
            "prompts": [row[:PROMPT] for row in ids],
            "responses": [row[PROMPT:] for row in ids],
            "loss_mask": sampled,
            "response_mask": sampled,
            "advantages": [torch.randn(len(row), generator=random) for row in sampled],
            "old_log_probs": [-row * torch.tensor(vocabulary).log() for row in sampled],
        }
        if self.tim:
            fields["rollout_log_probs"] = fields["old_log_probs"]
            fields[WEIGHTS_FIELD] = [row.float() for row in sampled]
        if layout := self.layout:
            scores = torch.rand(sum(lengths), len(layout.moe_layers), layout.experts, generator=random)
            fields["routed_experts"] = scores.topk(layout.top_k).indices.to(layout.dtype).split(lengths)
        if self.replays_sets:
            fields[SETS_FIELD] = [encode_sets(SamplingSets.from_lists([[0, token] for token in row])) for row in ids]
        return fields

    def recompute(self, fields, **options):
        """The log-probs, on the ranks that have them."""
        batch = self._batch(fields, **{"calculate_entropy": True, "compute_loss": False} | options)
        return _log_probs(self.worker.compute_log_prob(batch))

    def reference(self, fields):
        return _log_probs(self.worker.compute_ref_log_prob(self._batch(fields, compute_loss=False)))

    def update(self, fields, **options):
        """The gradient's norm, on the ranks that report it."""
        size = len(fields["input_ids"]) * self.backend.get_data_parallel_size()
        output = self.worker.update_actor(self._batch(fields, global_batch_size=size, mini_batch_size=size, **options))
        return None if output is None else tu.get(output, "metrics")["grad_norm"][0]

    def _batch(self, fields, **options):
        tensors = {name: rows if name == SETS_FIELD else nested(rows) for name, rows in fields.items()}
        return tu.get_tensordict(tensors, {"temperature": self.config.actor_rollout_ref.rollout.temperature} | options)


def _log_probs(output):
    return None if output is None else torch.cat([row[:-1] for row in output["log_probs"].unbind()])
