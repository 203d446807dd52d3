"""Replays a graph of SGLang's layers for each batch that only decodes. A size's first batch captures its graph."""

import engine_events
import wrapt
from operator_graph import OperatorGraph
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention


class _Graphs:
    def __init__(self):
        self._by_size = {}
        self._capturing = None
        self._batch = None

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
        runner.graph_runner = graphs  # where older versions keep theirs, and this one does not look
        wrapt.wrap_function_wrapper(type(runner.model.model), "forward", graphs.forward)
