"""Exact mode's model in veRL's own servers, on each version of each engine, beside the engine's stock model."""

import math
from dataclasses import dataclass, field

import pytest
import torch
from huggingface_hub import snapshot_download

from tests.engines import tiny_moe
from tests.engines.exact import STOCK, serve
from tests.engines.stacks import ENGINES, TRITON, TWO_CORES, Stack
from tests.training import ROLLOUT
from tim_plugin.engine.selftest import check_trainer

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
_VLLM, _SGLANG = f"+{ROLLOUT}.engine_kwargs.vllm", f"+{ROLLOUT}.engine_kwargs.sglang"
# Longer than a step's 256 tokens, and with a common prefix. Together they do not fit the tight caches.
_TEXT = torch.randint(2, tiny_moe.VOCABULARY, (6, 300), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [_TEXT[0][: 40 * index] + row[40 * index : 300 - 7 * index] for index, row in enumerate(_TEXT)]
TIGHT = {"data.max_response_length": 100, f"{ROLLOUT}.max_model_len": 512}
TIGHT_VLLM = TIGHT | {f"{_VLLM}.num_gpu_blocks_override": 22}
TIGHT_SGLANG = TIGHT | {f"{_SGLANG}.max_total_tokens": 704, f"{_SGLANG}.schedule_conservativeness": 0.01}
SETS = {f"{ROLLOUT}.top_k": 6, f"{ROLLOUT}.top_p": 0.9, "++tim.sampling_replay": "kept_set"}
UNTRUNCATED = SETS | {"++tim.sampling_replay": True, "++tim.fp32_lm_head": False}
SHARDED = {f"{ROLLOUT}.tensor_model_parallel_size": 2}
BY_EXPERTS = SHARDED | {f"{ROLLOUT}.expert_parallel_size": 2}
ROOMY = {f"{ROLLOUT}.max_model_len": 512}
ROOMY_VLLM = ROOMY | {f"{_VLLM}.kv_cache_memory_bytes": 256 << 20}
V2_RUNNER = Stack((), {}, {"VLLM_USE_V2_MODEL_RUNNER": "1"})


@dataclass
class Case:
    engine: str
    settings: dict = field(default_factory=dict)
    extras: tuple[Stack, ...] = ()
    pretrained: str | None = None
    program: str = "exact_rollout"


CASES = {
    "vllm": Case("vllm", TIGHT_VLLM | SETS),
    "vllm-untruncated": Case("vllm", UNTRUNCATED | SHARDED),
    "vllm-v2": Case("vllm", SETS, (TRITON, V2_RUNNER)),
    "vllm-0.36.0": Case("vllm-0.36.0", TIGHT_VLLM | SETS),
    "sglang": Case("sglang", TIGHT_SGLANG | SETS),
    "sglang-untruncated": Case("sglang", UNTRUNCATED | SHARDED, (TWO_CORES,)),
    "sglang-0.5.12": Case("sglang-0.5.12", TIGHT_SGLANG | SETS),
    "sglang-0.5.19": Case("sglang-0.5.19", TIGHT_SGLANG | SETS),
    "sglang-1.0.1": Case("sglang-1.0.1", TIGHT_SGLANG, program="exact_sglang_alone"),
    "vllm-granite": Case("vllm", BY_EXPERTS | ROOMY_VLLM, pretrained=GRANITE),
    "sglang-granite": Case("sglang", BY_EXPERTS | ROOMY, (TWO_CORES,), GRANITE),
}
CONTROLS = {
    "vllm-granite": Case("vllm", ROOMY_VLLM, pretrained=GRANITE),
    "sglang-granite": Case("sglang", ROOMY, pretrained=GRANITE),
}


def start(folder, case, settings=None):
    prompts = PROMPTS
    if case.pretrained:
        (folder / "model").symlink_to(snapshot_download(case.pretrained, allow_patterns=["*.json", "*.safetensors"]))
        prompts = [[token * 97 for token in prompt[:60]] for prompt in PROMPTS[:4]]
    else:  # with ids that the tokenizer lacks, which veRL keeps vLLM from sampling
        sizes = {"vocab_size": tiny_moe.VOCABULARY + 16, "moe_intermediate_size": 64, "max_position_embeddings": 512}
        tiny_moe.write_model(folder / "model", **sizes)
    stacks = (ENGINES[case.engine], *case.extras)
    return serve(folder, prompts, stacks, case.settings | (settings or {}), case.program)


@pytest.fixture(scope="module", params=CASES)
def served(request, tmp_path_factory):
    return start(tmp_path_factory.mktemp(request.param), CASES[request.param])


def test_no_log_prob_differs(served):
    count, total = served.differing()
    print(f"{count} of {total} differ")
    assert count == 0
    assert total >= 60


def test_the_self_test_traces_every_layer_and_the_trainer_reproduces_it(served):
    if evidence := served.found.get("evidence"):
        layers = [f"model.layers.{index}" for index in range(served.model.config.num_hidden_layers)]
        assert {*layers, "lm_head"} <= evidence.trace.rows.keys()
        check_trainer(served.model, evidence, mask=served.mask)


def test_each_rank_holds_its_share_and_all_of_it_is_verified(served):
    result = served.sync_check()
    assert result.faults == []
    assert result.verified == 1
    for rank in served.ranks:
        held = sum(entry.size for entry in rank.entries.values() if not entry.same_as)
        share = held / served.model.num_parameters()
        print(f"a rank holds {share:.4f}")
        assert math.isclose(share, 1 / len(served.ranks), rel_tol=0.03)


@pytest.mark.parametrize("name", CONTROLS)
def test_the_stock_model_differs(tmp_path, name):
    count, total = start(tmp_path, CONTROLS[name], STOCK).differing()
    print(f"{count} of {total} differ")
    assert count > total / 2
