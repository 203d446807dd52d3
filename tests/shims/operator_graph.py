"""Stands in for a CUDA graph."""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only


class OperatorGraph(TorchDispatchMode):
    """Records the operators that run inside `with`, and the memory that they read and write.

    As on a GPU, a replay runs no module's Python: no hook fires, and a weight that has moved is read at its old
    place. An engine's own operators, such as attention and a layer of experts, are replayed whole.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return self._record(operator, args, kwargs or {})

    def call_whole(self, function, *args, **kwargs):
        """Records `function` as one operator."""
        with _disable_current_modes():
            return self._record(function, args, kwargs)

    def _record(self, operator, args, kwargs):
        inputs = _pin((args, kwargs))
        result = operator(*args, **kwargs)
        self.calls.append((operator, inputs, tree_leaves(_pin(result))))
        return result

    def replay(self):
        for operator, (args, kwargs), outputs in self.calls:
            results = tree_leaves(operator(*args, **kwargs))
            for output, result in zip(outputs, results, strict=True):
                if isinstance(output, torch.Tensor) and not output.is_set_to(result):
                    output.copy_(result)


@contextlib.contextmanager
def exact_graph(group):
    """For exact mode's model. On a CPU its kernels are no operators, and `group`'s collectives would not be awaited."""
    from tim_plugin.exact.backends import cpu

    with OperatorGraph() as graph, contextlib.ExitStack() as stack:
        for owner, name in ((cpu, "_call"), (group, "all_gather"), (group, "all_reduce")):
            whole = functools.partial(graph.call_whole, getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, whole))
        yield graph


def is_exact(model):
    return type(model).__name__.startswith("TimExact")


def _pin(values):
    """An alias keeps its storage when the `data` of the tensor that it came from is replaced."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, values)
