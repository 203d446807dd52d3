"""Replays a graph of SGLang's layers for each batch that only decodes. A size's first batch captures its graph."""

import copy

import engine_events
import wrapt
from operator_graph import OperatorGraph, exact_graph, is_exact
from sglang.srt.distributed import get_tp_group
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention

_STATIC = ("input_ids", "positions", "req_pool_indices", "seq_lens", "out_cache_loc")


class _Graphs:
    def __init__(self):
        self._by_size = {}
        self._capturing = None
        self._batch = None
        self.runner = None

    def forward(self, original, _layers, args, kwargs):
        ids, positions, self._batch, *others = args
        size = len(ids)
        if not self._batch.forward_mode.is_decode():
            engine_events.record("forward", kind="eager", tokens=size)
            return original(*args, **kwargs)
        if size not in self._by_size:
            inputs = ids.clone(), positions.clone()
            with OperatorGraph() as self._capturing:
                hidden_states = original(*inputs, self._batch, *others, **kwargs)
            self._by_size[size] = self._capturing, inputs, hidden_states
            self._capturing = None
        graph, (static_ids, static_positions), hidden_states = self._by_size[size]
        static_ids.copy_(ids)
        static_positions.copy_(positions)
        graph.replay()
        engine_events.record("forward", kind="replayed", tokens=size)
        return hidden_states

    def forward_exact(self, original, _model, args, kwargs):
        """All of exact mode's step is captured, on copies of what SGLang keeps in static buffers."""
        batch, size = args[2], len(args[0])
        if not batch.forward_mode.is_decode():
            engine_events.record("forward", kind="eager", tokens=size)
            return original(*args, **kwargs)
        self._keep_states_static(size)
        is_new = size not in self._by_size
        if is_new:
            static = copy.copy(batch)
            for name in _STATIC:
                setattr(static, name, getattr(batch, name).clone())
            with exact_graph(get_tp_group()) as graph:
                self._by_size[size] = graph, static, original(static.input_ids, static.positions, static)
        graph, static, output = self._by_size[size]
        for name in _STATIC:
            getattr(static, name).copy_(getattr(batch, name))
        if not is_new:  # this capture has run the step, and a recurrent state must take each token once
            graph.replay()
        engine_events.record("forward", kind="replayed", tokens=size)
        return type(output)(next_token_logits=output.next_token_logits.clone())

    def _keep_states_static(self, size):
        """A hybrid's places in the pool of recurrent states, as SGLang's graph runner keeps them."""
        if backend := getattr(self.runner.attn_backend, "linear_attn_backend", None):
            for name in ("query_start_loc", "mamba_cache_indices"):
                values = getattr(backend.forward_metadata, name)
                static = self._by_size.setdefault((size, name), values.clone())
                setattr(backend.forward_metadata, name, static.copy_(values))

    # The CPU's attention and experts loop in Python over what a GPU's kernels read from memory.
    def attend(self, original, _layer, args, kwargs):
        if self._capturing is None:
            return original(*args, **kwargs)
        return self._capturing.call_whole(lambda q, k, v: original(q, k, v, self._batch, **kwargs), *args[:3])

    def run_experts(self, original, _layer, args, kwargs):
        if self._capturing is None:
            return original(*args, **kwargs)
        return self._capturing.call_whole(original, *args, **kwargs)


def install(model_runner):
    graphs = _Graphs()
    wrapt.wrap_function_wrapper(RadixAttention, "forward", graphs.attend)
    wrapt.wrap_function_wrapper(FusedMoE, "forward", graphs.run_experts)

    @wrapt.patch_function_wrapper(model_runner.ModelRunner, "load_model")
    def load_model(original, runner, args, kwargs):
        original(*args, **kwargs)
        graphs.runner = runner
        runner.graph_runner = graphs  # where older versions keep theirs, and this one does not look
        if is_exact(runner.model):
            wrapt.wrap_function_wrapper(type(runner.model), "forward", graphs.forward_exact)
        else:
            wrapt.wrap_function_wrapper(type(runner.model.model), "forward", graphs.forward)
