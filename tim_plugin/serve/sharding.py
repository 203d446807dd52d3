"""Tensor and expert parallelism with the bits of one device.

Each product is split by its outputs, so a rank computes whole dot products and the results are only gathered. The two
reductions, of embeddings and of experts' outputs, have one rank's value and zeros from the others.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from tim_plugin.errors import TimError
from tim_plugin.exact.deltanet import is_delta_net
from tim_plugin.hf.structure import is_packed_experts
from tim_plugin.hf.types import Model
from tim_plugin.serve.recurrent import split_heads

# Projections whose outputs can stay on their rank until the projection that joins them.
_BLOCKS = {"o_proj": ("q_proj", "k_proj", "v_proj"), "down_proj": ("gate_proj", "up_proj")}
# Routers are small, and some models read their weights without calling them.
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")


class Group(Protocol):
    """The ranks that share a model, as vLLM's and SGLang's `GroupCoordinator`."""

    rank_in_group: int
    world_size: int

    def all_gather(self, input_: Tensor, dim: int) -> Tensor: ...

    def all_reduce(self, input_: Tensor) -> Tensor: ...


class ShardSpec(NamedTuple):
    """Piece `piece` of `pieces` along `dim`, from each of `segments` equal parts. A short last piece is padded."""

    dim: int
    piece: int
    pieces: int
    segments: int = 1
    lengths: tuple[int, ...] = ()  # of the parts, where they are not equal

    def size(self, whole: int) -> int:
        return -(-whole // self.pieces)

    def take(self, whole: Tensor) -> Tensor:
        """Returns a view where it can be one."""
        if self.lengths:
            parts = whole.split(list(self.lengths), self.dim)
            return torch.cat([self._replace(lengths=()).take(part) for part in parts], self.dim)
        size = self.size(whole.shape[self.dim] // self.segments)
        by_segment = whole.movedim(self.dim, -1).unflatten(-1, (self.segments, -1))
        own = by_segment[..., self.piece * size : (self.piece + 1) * size]
        if own.shape[-1] < size:
            own = functional.pad(own, (0, size - own.shape[-1]))
        return own.flatten(-2).movedim(-1, self.dim)


class Sharding:
    """Plans a model's split over `group`, and gives its modules the collectives. The model may be on the meta device.

    `cuts` says which part of a parameter this rank holds. The outputs of the modules in `local` are a rank's part too.
    """

    def __init__(self, model: Model, group: Group | None, expert_parallel: bool = False) -> None:
        self.cuts: dict[nn.Parameter, ShardSpec] = {}
        self.local: set[nn.Module] = set()
        self._local_blocks: set[nn.Module] = set()
        self.size = group.world_size if group else 1
        if group is None or self.size == 1:
            return
        self._group = group
        self._rank = group.rank_in_group
        self._config = model.config.get_text_config()
        plan = self._config.base_model_tp_plan or {}
        self._split_embedding(model.get_input_embeddings())
        for name, module in model.named_modules():  # a block comes ahead of its projections
            if is_packed_experts(module) or hasattr(module, "input_linear"):
                self._split_experts(module, expert_parallel)
            elif is_delta_net(module):
                self._split_delta_net(module)
            elif type(module) is nn.Linear and module not in self.local and not _ROUTER.search(name):
                self._split_linear(module, may_pad=module is model.get_output_embeddings())
            else:
                self._keep_local(name, module, plan)

    def own_heads(self, layer: nn.Module, states: Tensor) -> Tensor:
        """Returns this rank's heads, from the [tokens, heads, width] that `layer` gives its attention."""
        if self.size == 1 or layer in self._local_blocks:
            return states
        return self._head_cut(states.shape[1], dim=1).take(states)

    def own_sinks(self, sinks: Tensor | None) -> Tensor | None:
        if sinks is None or self.size == 1:
            return sinks
        return self._head_cut(len(sinks)).take(sinks)

    def join_heads(self, layer: nn.Module, attended: Tensor) -> Tensor:
        if self.size == 1 or layer in self._local_blocks:
            return attended
        return self._gather(attended.flatten(1)).unflatten(1, (-1, attended.shape[2]))

    def _head_cut(self, heads: int, dim: int = 0) -> ShardSpec:
        """Ranks share a head where there are fewer heads than ranks."""
        if heads % self.size and self.size % heads:
            raise TimError(f"{heads} attention heads cannot be split over {self.size} ranks. Choose another number")
        pieces = min(heads, self.size)
        return ShardSpec(dim, self._rank * pieces // self.size, pieces)

    def _gather(self, x: Tensor) -> Tensor:
        return self._group.all_gather(x.contiguous(), -1)

    def _cut_rows(self, layer: nn.Module, cut: ShardSpec) -> None:
        self.cuts |= dict.fromkeys(layer.parameters(), cut)

    def _split_linear(self, layer: nn.Linear, may_pad: bool) -> None:
        width = layer.out_features
        if may_pad or width % self.size == 0:
            self._cut_rows(layer, ShardSpec(0, self._rank, self.size))
            layer.register_forward_hook(lambda _, __, output: self._gather(output)[..., :width].contiguous())

    def _split_embedding(self, embedding: nn.Embedding) -> None:
        cut = ShardSpec(0, self._rank, self.size)
        rows = cut.size(embedding.num_embeddings)
        self.cuts[embedding.weight] = cut  # type: ignore[index]
        embedding.padding_idx = None  # it only stops a gradient
        vars(embedding)["forward"] = functools.partial(self._embed, embedding.forward, self._rank * rows, rows)

    def _embed(self, forward: Any, first: int, rows: int, ids: Tensor) -> Tensor:
        own = ids - first
        is_elsewhere = (own < 0) | (own >= rows)
        embedded = forward(own.masked_fill(is_elsewhere, 0))
        return self._group.all_reduce(embedded.masked_fill_(is_elsewhere.unsqueeze(-1), 0))

    def _keep_local(self, name: str, block: Any, plan: Mapping[str, str]) -> None:
        """This applies where transformers' own plan says that the block's code works on a share of its heads or
        columns.
        """
        path = re.sub(r"\.\d+", ".*", name)
        styles = {key.rpartition(".")[2]: style for key, style in plan.items() if path.endswith(key.rpartition(".")[0])}
        for last, firsts in _BLOCKS.items():
            layers = [getattr(block, child, None) for child in (*firsts, last)]
            is_planned = styles.get(last) == "rowwise" and all(styles.get(first) == "colwise" for first in firsts)
            if not is_planned or any(type(layer) is not nn.Linear for layer in layers):
                continue
            if last == "down_proj" and block.up_proj.out_features % self.size:
                continue
            for first in firsts:
                self._cut_rows(getattr(block, first), self._local_cut(block, first))
            self._join_at(block, getattr(block, last))
            self._local_blocks.add(block)

    def _split_delta_net(self, layer: Any) -> None:
        for parameter, lengths in split_heads(layer, self.size).items():
            self.cuts[parameter] = ShardSpec(0, self._rank, self.size, lengths=lengths)
        self._join_at(layer, layer.out_proj)

    def _join_at(self, block: nn.Module, joining: nn.Module) -> None:
        """The block's other modules work on this rank's share, and `joining` is given every rank's."""
        joining.register_forward_pre_hook(lambda _, inputs: self._gather(inputs[0]))
        self.local |= set(block.modules()) - {joining, block}

    def _local_cut(self, block: Any, projection: str) -> ShardSpec:
        if projection in _BLOCKS["down_proj"]:
            return ShardSpec(0, self._rank, self.size)
        heads = self._config.num_attention_heads
        if projection != "q_proj":
            heads //= getattr(block, "num_key_value_groups", 1)
        return self._head_cut(heads)

    def _split_experts(self, experts: Any, expert_parallel: bool) -> None:
        if is_packed_experts(experts):
            weights = dict(experts.named_parameters(recurse=False))
            are_halves = experts.has_gate and getattr(experts, "is_concatenated", True)
            output_dim = 2 if experts.is_transposed else 1
        elif experts.input_linear.weight.dim() == 3:  # Granite's
            weights = {"gate_up_proj": experts.input_linear.weight, "down_proj": experts.output_linear.weight}
            are_halves = True
            output_dim = 1
        else:
            return
        self.local |= {activation for activation in experts.children() if not list(activation.parameters())}
        count = len(weights["down_proj"])
        for name, weight in weights.items():
            if expert_parallel:
                cut = ShardSpec(0, self._rank, self.size)
            else:
                segments = 2 if are_halves and name.startswith("gate_up") else 1
                cut = ShardSpec(output_dim if weight.dim() == 3 else 1, self._rank, self.size, segments)
            # Gate and up come in pairs, also where they are interleaved.
            unit = 2 if name.startswith("gate_up") and not expert_parallel else 1
            if weight.shape[cut.dim] % (unit * self.size):
                raise TimError(
                    f"the experts' {name}, shaped {list(weight.shape)}, cannot be split over {self.size} ranks"
                )
            self.cuts[weight] = cut
        if expert_parallel:
            own = count // self.size
            experts.expert_share = WholeExperts(self._group, self._rank * own)
            for module in experts.modules():
                if any(weight in self.cuts for weight in module.parameters(recurse=False)):
                    module.held_experts = range(self._rank * own, (self._rank + 1) * own)  # for the sync check
        else:
            experts.expert_share = SplitExperts(self._group)


class WholeExperts:
    """Expert parallelism: this rank has a run of whole experts, from the `first`."""

    def __init__(self, group: Group, first: int) -> None:
        self._group = group
        self.first = first

    def gather_hidden(self, hidden: Tensor) -> Tensor:
        return hidden

    def merge_terms(self, terms: Tensor) -> Tensor:
        return self._group.all_reduce(terms)

    def gather_output(self, x: Tensor) -> Tensor:
        return x


class SplitExperts:
    """Tensor parallelism: this rank has some outputs of every expert."""

    first = 0

    def __init__(self, group: Group) -> None:
        self._group = group

    def gather_hidden(self, hidden: Tensor) -> Tensor:
        return self._group.all_gather(hidden.contiguous(), -1)

    def merge_terms(self, terms: Tensor) -> Tensor:
        return terms

    def gather_output(self, x: Tensor) -> Tensor:
        return self._group.all_gather(x, -1)
