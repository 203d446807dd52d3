"""The three switches and the guard on veRL's own servers: under LoRA, speculation, disaggregation and sharding, and
on each version of each engine."""

import sys
from dataclasses import dataclass, field

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.engines import tiny_moe
from tests.engines.events import events
from tests.engines.stacks import ENGINES, MOONCAKE, NIXL, TRITON, TWO_CORES, Stack
from tests.launcher import environment, launch
from tests.training import ROLLOUT
from tim_plugin import SyncCheck, fingerprint
from tim_plugin.cli.demo import as_overrides
from tim_plugin.doctor.live.sides import SCORED_BLOCK
from tim_plugin.guard.weights.fingerprints import Fingerprint

pytestmark = pytest.mark.slow

TEMPERATURE, TOP_K, RANK = 0.7, 4, 8
# Logits in the hundreds, which bf16 rounds to about whole numbers. The rest of the model errs by about 0.01.
LOGIT_OFFSET, TOLERANCE = 192, 0.025
PROMPTS = torch.randint(2, tiny_moe.VOCABULARY, (6, 40), generator=torch.Generator().manual_seed(0)).tolist()
SETTINGS = {
    "+tim_platform": "cpu",
    "+tim": "moe",
    "++tim.sampling_replay": True,
    "actor_rollout_ref.model.path": "model",
    f"{ROLLOUT}.load_format": "auto",
    f"{ROLLOUT}.temperature": TEMPERATURE,
    f"{ROLLOUT}.top_k": TOP_K,
    f"{ROLLOUT}.max_num_seqs": 8,
}
ADAPTED = ["q_proj", "k_proj", "v_proj", "o_proj", "lm_head"]
LORA = {"actor_rollout_ref.model.lora_rank": RANK, "actor_rollout_ref.model.target_modules": ADAPTED}
# vLLM's CPU experts take no adapter.
VLLM_LORA = {f"+{ROLLOUT}.engine_kwargs.vllm.lora_target_modules": ["qkv_proj", "o_proj", "lm_head"]}
SHARDED = {f"{ROLLOUT}.tensor_model_parallel_size": 2}
APART = {f"{ROLLOUT}.disaggregation.enabled": True}
NO_ROUTES = {"++tim.routing_replay": False}
_VLLM_DRAFT = f"+{ROLLOUT}.engine_kwargs.vllm.speculative_config"
VLLM_DRAFT = {
    f"{ROLLOUT}.disable_log_stats": False,
    f"{_VLLM_DRAFT}.method": "draft_model",
    f"{_VLLM_DRAFT}.model": "draft",
    f"{_VLLM_DRAFT}.num_speculative_tokens": 2,
}
_MTP = {"actor_rollout_ref.model.mtp.enable": True, "actor_rollout_ref.model.mtp.enable_rollout": True}
VLLM_MTP = {
    **_MTP,
    f"{ROLLOUT}.disable_log_stats": False,
    f"{_VLLM_DRAFT}.model": "glm_mtp",
    **{f"+{ROLLOUT}.engine_kwargs.vllm.hf_overrides.{key}": value for key, value in tiny_moe.AS_GLM.items()},
}
SGLANG_MTP = {
    **_MTP,
    "actor_rollout_ref.model.mtp.speculative_num_steps": 1,
    "actor_rollout_ref.model.mtp.speculative_num_draft_tokens": 2,
    f"+{ROLLOUT}.engine_kwargs.sglang.speculative_draft_model_path": "mtp",
}


@dataclass
class Case:
    engine: str
    settings: dict = field(default_factory=dict)
    extras: tuple[Stack, ...] = ()
    in_ci: bool = False
    program: str = "rollout"
    sizes: dict = field(default_factory=dict)


CASES = {
    **{engine: Case(engine) for engine in ENGINES},
    "sglang-1.0.1": Case("sglang-1.0.1", program="sglang_alone"),
    "vllm-lora": Case("vllm", LORA | VLLM_LORA, in_ci=True),
    # With a tokenizer, veRL reads routes in another way than in the other runs.
    "sglang-lora": Case(
        "sglang",
        LORA
        | {f"{ROLLOUT}.skip_tokenizer_init": False, f"+{ROLLOUT}.engine_kwargs.sglang.lora_backend": "torch_native"},
        in_ci=True,
    ),
    "vllm-draft": Case("vllm", VLLM_DRAFT, (TRITON,)),
    "vllm-mtp": Case("vllm", VLLM_MTP, (TRITON,)),
    "vllm-0.36.0-mtp": Case("vllm-0.36.0", VLLM_MTP),
    "vllm-0.36.0-lora": Case("vllm-0.36.0", LORA | VLLM_LORA),
    "vllm-0.36.0-draft": Case("vllm-0.36.0", VLLM_DRAFT),
    "sglang-0.5.19-mtp": Case("sglang-0.5.19", SGLANG_MTP),
    "vllm-sharded": Case("vllm", SHARDED),
    # On a CPU, SGLang pads each rank's share of an expert to 32, and would leave the second nothing but zeros.
    "sglang-sharded": Case("sglang", SHARDED, (TWO_CORES,), sizes={"moe_intermediate_size": 64}),
    "vllm-apart": Case("vllm", APART | NO_ROUTES, (NIXL,)),
    "vllm-0.36.0-apart": Case("vllm-0.36.0", APART, (NIXL,)),
    "sglang-apart": Case("sglang", APART | {f"{ROLLOUT}.disaggregation.transfer_backend": "mooncake"}, (MOONCAKE,)),
}


def write_adapter(folder):
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = LoraConfig(r=RANK, target_modules=ADAPTED, init_lora_weights=False)
        get_peft_model(model, config).save_pretrained(folder / "adapter", save_embedding_layers=False)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if case.in_ci else pytest.mark.sweep) for name, case in CASES.items()],
)
def served(request, tmp_path_factory):
    """The folder, each sequence's ids, log-probs, routes and SGLang's verifying passes, and the fingerprints."""
    case, folder = CASES[request.param], tmp_path_factory.mktemp(request.param)
    tiny_moe.write_model(folder / "model", LOGIT_OFFSET, **case.sizes)
    if SGLANG_MTP.keys() <= case.settings.keys():  # SGLang verifies greedily on a CPU
        tiny_moe.favour_successors(folder / "model")
    tiny_moe.write_draft(folder / "model", folder / "draft")
    tiny_moe.write_mtp(folder / "draft", folder / "mtp")
    tiny_moe.write_glm_mtp(folder / "mtp", folder / "glm_mtp")
    if LORA.keys() <= case.settings.keys():
        write_adapter(folder)
    torch.save(PROMPTS, folder / "prompts.pt")
    stacks = (ENGINES[case.engine], *case.extras)
    settings = {key: value for stack in stacks for key, value in stack.settings.items()} | SETTINGS | case.settings
    command = [sys.executable, "-m", f"tests.engines.programs.{case.program}", *as_overrides(settings)]
    launch(command, folder, environment(folder, *stacks))
    return folder, *torch.load(folder / "output.pt")


@torch.no_grad()
def reference(folder, rows, adapted=True):
    """transformers in float64: the logits before each sampled token, and each token's routes."""
    model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float64, experts_implementation="eager")
    if adapted and (folder / "adapter").exists():
        model = PeftModel.from_pretrained(model, folder / "adapter").double()
    ids = torch.stack([row[0] for row in rows])[:, :-1]
    output = model(ids, output_router_logits=True)
    routes = torch.stack(output.router_logits, 1).topk(tiny_moe.TOP_K).indices.unflatten(0, ids.shape)
    return output.logits[:, len(PROMPTS[0]) - 1 :], routes


def gap(logits, rows):
    sampled = torch.stack([row[0][len(PROMPTS[0]) :] for row in rows])
    expected = (logits.double() / TEMPERATURE).log_softmax(-1).gather(-1, sampled[..., None])[..., 0]
    return (expected - torch.stack([row[1] for row in rows])).abs().mean()


def test_log_probs_are_a_float32_head_s_over_the_whole_vocabulary(served):
    folder, rows, _ = served
    logits, _ = reference(folder, rows)
    print(f"mean error of a log-prob: {gap(logits, rows):.4f}")
    assert gap(logits, rows) < TOLERANCE
    assert gap(logits.bfloat16(), rows) > 4 * TOLERANCE, "a 16-bit head would pass"
    assert gap(logits.masked_fill(logits < logits.topk(TOP_K).values[..., -1:], -1e4), rows) > 2 * TOLERANCE
    if (folder / "adapter").exists():
        assert gap(reference(folder, rows, adapted=False)[0], rows) > 4 * TOLERANCE, "the base model would pass"


def test_tokens_are_drawn_from_the_truncated_distribution(served):
    folder, rows, _ = served
    logits, _ = reference(folder, rows)
    sampled = torch.stack([row[0][len(PROMPTS[0]) :] for row in rows])
    ranks = (logits > logits.gather(-1, sampled[..., None])).sum(-1)
    assert (ranks < TOP_K).float().mean() > 0.93  # near-ties aside
    if passes := sum(row[3] or 0 for row in rows):  # SGLang's, each of which gives one token or two
        assert sampled.numel() / 2 < passes < sampled[:, 1:].numel(), "all drafts met the same fate"
        assert (sampled.diff() != 0).float().mean() > 0.5, "a shift of the routes would not show"
    else:
        assert (ranks > 0).float().mean() > 0.25
    if (folder / "drafts.pt").exists():
        accepted, drafted = torch.load(folder / "drafts.pt")
        assert 0 < accepted < drafted, "all drafts met the same fate"


def test_routes_are_the_policy_s_for_the_prompt_and_the_answer(served):
    folder, rows, _ = served
    if rows[0][2] is None:
        pytest.skip("this engine has no routes here, which start-up refuses")
    _, expected = reference(folder, rows)
    agree = (torch.stack([row[2] for row in rows]).sort().values == expected.sort().values).all(-1).float()
    for part in agree.split(len(PROMPTS[0]), dim=1):
        assert part.mean((0, 1)).min() > 0.85  # in each layer; bf16 breaks a few near-ties the other way


def test_a_diagnosis_has_a_long_prompt_scored_in_blocks_or_not_at_all(served):
    folder, _, _ = served
    if not (folder / "scores.pt").exists():
        pytest.skip("this engine scores no prompt here")
    whole, ours = torch.load(folder / "scores.pt")
    sizes = [event["tokens"] for event in events(folder, "logits") if event["tokens"] <= len(whole) + 1]
    if folder.name.startswith("sglang-lora"):
        assert "cannot score a prompt in blocks" in ours
        return
    assert ours == pytest.approx(whole, abs=1e-3)
    assert max(sizes) >= len(whole), "the engine's own code takes it in one piece"
    assert max(sizes[-2:]) == SCORED_BLOCK


def test_the_guard_reads_the_whole_model(served):
    folder, _, held = served
    if not held:
        pytest.skip("this engine loads no plugins, which start-up says")
    weights, has_adapter = load_file(folder / "model" / "model.safetensors"), (folder / "adapter").exists()
    if has_adapter:
        weights |= load_file(folder / "adapter" / "adapter_model.safetensors")
    for server in held:
        result = SyncCheck()(fingerprint(weights), [Fingerprint.from_text(rank) for rank in server])
        assert result.findings == []
        assert result.verified + sum(each.share for each in result.unchecked if "lora_" in each.name) > 0.99
        assert len(server) == (2 if "sharded" in folder.name else 1)


@pytest.mark.sweep
def test_on_blackwell_vllm_passes_over_the_kernel_that_records_no_routes(tmp_path):
    tiny_moe.write_model(tmp_path / "model")
    command = [sys.executable, "-m", "tests.engines.programs.vllm_kernels"]
    printed = launch(command, tmp_path, environment(tmp_path, ENGINES["vllm"], TIM_VLLM="1"))
    assert "routes=False skips_router=True" in printed and "routes=True skips_router=False" in printed
