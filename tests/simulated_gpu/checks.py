"""Run on the simulated GPU: it has to catch what a real one would, or the tests on it could not fail."""

from types import SimpleNamespace

import pytest
import torch

from tests import simulated_gpu
from tim_plugin.hf.loading import skeleton

values = torch.ones(256, device="cuda")
with pytest.raises(RuntimeError, match="same device"):
    values + torch.ones(256)
with pytest.raises(RuntimeError, match="generator"):
    values.normal_(generator=torch.Generator())
assert torch.empty(4, device="cuda").isnan().all()

with simulated_gpu.measured() as usage:
    (values + 1).sum().item()
assert usage.added == 4 * 256 + 4
assert usage.waits == 1

with simulated_gpu.limited(1000), pytest.raises(torch.OutOfMemoryError):
    values + 1
values.untyped_storage().resize_(0)
with pytest.raises(RuntimeError, match="illegal memory access"):
    values.sum()

# A layer that names its device, as fla's norm does, takes no memory there in a skeleton.
names_device = SimpleNamespace(from_config=lambda *_, **__: torch.nn.Linear(8, 8, device=torch.cuda.current_device()))
with simulated_gpu.measured() as usage:
    assert skeleton(names_device, None, False).weight.is_meta
assert usage.added == 0
