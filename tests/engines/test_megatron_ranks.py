"""veRL's Megatron engine on two gloo ranks replays random routes as transformers does, forward and backward."""

import sys

import pytest
import torch

from tests.engines import tiny_moe
from tests.engines.launch import HERE, launch
from tests.engines.stacks import MEGATRON

pytestmark = pytest.mark.slow

LAYOUTS = {
    "tensor, sequence and expert": {
        "tensor_model_parallel_size": 2,
        "sequence_parallel": True,
        "expert_model_parallel_size": 2,
        "expert_tensor_parallel_size": 1,
    },
    "pipeline": {"pipeline_model_parallel_size": 2},
}
LENGTHS = (9, 14, 5, 12)  # two micro-batches, and odd lengths that sequence parallelism has to pad
TOLERANCE = 0.05  # bf16 against float32


@pytest.fixture(scope="module")
def replayed(tmp_path_factory: pytest.TempPathFactory) -> dict:
    folder = tmp_path_factory.mktemp("megatron_ranks")
    tiny_moe.write_model(folder / "model")
    random = torch.Generator().manual_seed(0)
    sequences = [torch.randint(tiny_moe.VOCABULARY, (length,), generator=random) for length in LENGTHS]
    scores = [torch.rand(length, tiny_moe.LAYERS, tiny_moe.EXPERTS, generator=random) for length in LENGTHS]
    routes = [score.topk(tiny_moe.TOP_K).indices for score in scores]
    torch.save((LAYOUTS, sequences, [row.short() for row in routes]), folder / "input.pt")
    launch([sys.executable, str(HERE / "programs" / "megatron_ranks.py")], folder, MEGATRON)
    log_probs, gradients = tiny_moe.replay(folder / "model", sequences, routes)
    return {
        "ranks": [torch.load(folder / f"rank{rank}.pt") for rank in range(2)],
        "log_probs": torch.cat(log_probs),
        "router_gradients": gradients,
        "log_probs_with_own_routes": torch.cat([own for own, _ in tiny_moe.score(folder / "model", sequences)]),
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_log_probs(replayed: dict, layout: str) -> None:
    found = torch.cat(replayed["ranks"][-1][layout]["log_probs"])
    assert (found - replayed["log_probs"]).abs().max() < TOLERANCE
    assert (found - replayed["log_probs_with_own_routes"]).abs().max() > 5 * TOLERANCE


@pytest.mark.parametrize("layout", LAYOUTS)
def test_router_gradients(replayed: dict, layout: str) -> None:
    found = [item for rank in replayed["ranks"] for item in rank[layout]["router_gradients"].items()]
    assert {layer for layer, _ in found} == set(range(tiny_moe.LAYERS))
    for layer, gradient in found:
        expected = replayed["router_gradients"][layer]
        assert (gradient - expected).norm() < TOLERANCE * expected.norm()
