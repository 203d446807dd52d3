"""Captures vLLM's decode step at start-up, on its dummy weights, and replays it for each batch that only decodes."""

from unittest import mock

import engine_events
import torch
import wrapt
from operator_graph import OperatorGraph, exact_graph, is_exact
from vllm.compilation.counter import compilation_counter
from vllm.compilation.piecewise_backend import PiecewiseBackend
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context

_graphs = {}  # by batch size, smallest first: the graph, and the tensor that it leaves the hidden states in
_pieces = []  # the compiled pieces that have run in this forward pass


def install(cpu_worker):
    wrapt.wrap_function_wrapper(cpu_worker.CPUWorker, "compile_or_warm_up_model", _capture_after_warm_up)
    wrapt.wrap_function_wrapper(cpu_worker.CPUModelRunner, "_model_forward", _replay_or_run)
    wrapt.wrap_function_wrapper(PiecewiseBackend, "__call__", _note_piece)


def _capture_after_warm_up(original, worker, args, kwargs):
    times = original(*args, **kwargs)
    runner = worker.model_runner
    if not worker.use_v2_model_runner:  # that one has no graphs here
        powers = {2**exponent for exponent in range(runner.max_num_reqs.bit_length())}
        for size in sorted(powers | {runner.max_num_reqs}):
            _graphs[size] = (_capture_exact if is_exact(runner.model) else _capture)(runner, size)
    compiles = compilation_counter.num_inductor_compiles
    engine_events.record("start", graphs=len(_graphs), inductor_compiles=compiles, v2=worker.use_v2_model_runner)
    return times


def _note_piece(original, piece, args, kwargs):
    _pieces.append(piece)
    return original(*args, **kwargs)


@torch.inference_mode()
def _capture(runner, size):
    """Of the uncompiled model, since Inductor's kernels are no operators."""
    context = set_forward_context(None, runner.vllm_config, num_tokens=size, skip_compiled=True)
    with context, OperatorGraph() as graph:
        hidden_states = runner.model(input_ids=runner.input_ids.gpu[:size], positions=runner.positions[:size])
    return graph, hidden_states


def _capture_exact(runner, size):
    """With attention, on the batch that vLLM makes up for a capture."""
    captured, forward = [], runner.model.forward

    def capture(*args, **kwargs):
        with exact_graph(get_tp_group()) as graph:
            captured.extend((graph, forward(*args, **kwargs)))
        return captured[1]

    with mock.patch.object(runner.model, "forward", capture):
        runner._dummy_run(size, force_attention=True, uniform_decode=True, is_graph_capturing=True)
    return captured


def _replay_or_run(original, runner, args, kwargs):
    tokens = len(kwargs["input_ids"])
    if tokens == runner.input_batch.num_reqs:
        graph, hidden_states = next(_graphs[size] for size in _graphs if size >= tokens)  # padded, as on a GPU
        for table in runner.input_batch.block_table.block_tables:
            table.slot_mapping.gpu[tokens : len(hidden_states)] = -1  # as vLLM marks its padding
        graph.replay()
        engine_events.record("forward", kind="replayed", tokens=tokens)
        return hidden_states[:tokens]
    _pieces.clear()
    hidden_states = original(*args, **kwargs)
    engine_events.record("forward", kind="compiled" if _pieces else "eager", tokens=tokens)
    return hidden_states
