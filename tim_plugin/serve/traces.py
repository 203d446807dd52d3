"""A fingerprint of what each module returns, by which the self-test names the first one that differs."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tim_plugin.errors import TimError
from tim_plugin.hf import structure


@dataclass
class FingerprintTrace:
    """A fingerprint of each row that each module returned, in the order in which the modules first returned.

    Rows are compared as sets, so it does not matter how either side laid its tokens out.
    """

    rows: dict[str, set[int]] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)

    def add(self, other: "FingerprintTrace") -> None:
        for name, rows in other.rows.items():
            self.rows.setdefault(name, set()).update(rows)
        self.classes |= other.classes

    def require_within(self, other: "FingerprintTrace", sides: str) -> None:
        for name, rows in self.rows.items():
            if missing := rows - other.rows.get(name, rows):
                raise TimError(
                    f"exact mode's self-test failed: {name} ({self.classes[name]}) is the first module whose output "
                    f"differs between {sides}, in {len(missing)} of {len(rows)} rows. Check that both have the same "
                    "weights and types, no dropout, and no other library's kernel there, or switch exact mode off"
                )


def plain_name(name: str) -> str:
    """Returns a module's or a buffer's name without what FSDP and PEFT add to it."""
    return structure.plain_name(name).removeprefix("base_model.model.")


@contextmanager
def tracing(model: nn.Module) -> Iterator[FingerprintTrace]:
    trace = FingerprintTrace()
    with tracing_into(model, lambda: trace):
        yield trace


@contextmanager
def tracing_into(
    model: nn.Module, current: Callable[[], FingerprintTrace | None], skipped: Collection[nn.Module] = ()
) -> Iterator[None]:
    """Each output goes to the trace that `current` gives at that time, if any."""

    def note(name: str, module: nn.Module, _: object, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        is_rows = isinstance(output, Tensor) and output.is_floating_point() and output.dim() > 1 and output.numel()
        if is_rows and (trace := current()):
            trace.rows.setdefault(name, set()).update(_fingerprints(output))
            trace.classes[name] = type(module).__name__

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if module not in skipped:
                hooks.enter_context(module.register_forward_hook(functools.partial(note, plain_name(name))))
        yield


def _fingerprints(output: Tensor) -> list[int]:
    rows = output.detach().float().flatten(0, -2) + 0.0  # a sum with other ranks' zeros turns -0 into 0
    bits = rows.contiguous().view(torch.int32).cpu()
    factors = torch.randint(2**62, bits.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu") | 1
    return (bits * factors).sum(-1).tolist()
