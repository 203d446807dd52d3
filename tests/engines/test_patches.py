import json
import sysconfig
from pathlib import Path

import pytest

from tests.engines import signatures
from tests.launcher import ROOT

pytestmark = pytest.mark.slow
# The start of each target's name that a version lacks or spells otherwise, and that is never used there.
UNUSED = {
    "verl-0.8.0": (
        "PPOTrainer.",  # it has no V1 trainer
        "ReplayBuffer.",
        *("Platform", "get_platform"),  # nor a registry of platforms
        *("align_r3", "build_r3", "iter_model_routers"),
        "MegatronEngineWithLMHead._lm_head",  # alignment under Megatron is refused at start-up
        "RouterReplay.",
    ),
    "sglang-0.5.8": ("LogitsProcessor.",),  # it loads no plugins
    "sglang-1.0.1": ("SchedulerDisaggregationPrefillMixin.",),  # it returns a prompt's routes by itself
    "vllm-0.12.0": (
        *("FusedMoEExperts.", "GPUModelRunner.", "VllmConfig."),  # it records no routes
        *("PromptLogprobsWorker.", "compute_prompt_logprobs_"),  # the diagnosis scores no prompt on its V2 runner
        *("apply_temperature", "compute_token_logprobs"),  # exact mode is refused
    ),
    "vllm-0.18.0": ("VllmConfig.", "compute_token_logprobs"),  # it refuses no draft model; exact mode is refused
    "vllm-0.36.0": ("GPUModelRunner.", "Sampler."),  # it keeps a draft's routes apart by itself, and has no V1 sampler
    "transformers-5.27.1": ("PreTrainedModel.forward",),  # inherited from torch, whose source is not read
    "trl-1.20.0": ("LLM", "ChunkedLogProbFunction.apply"),  # the same, from vLLM and from torch
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("patches")


@pytest.fixture(scope="module")
def declared(folder):
    return signatures.declared(folder)


def test_each_patch_fits_the_real_package_and_is_a_row_in_the_docs(folder, declared):
    page = (ROOT / "docs" / "patches.md").read_text()
    table = page.partition("| target | when, and what | file |\n|---|---|---|\n")[2]
    expected = (folder / "patches.md").read_text()
    assert expected and table.partition("\n\n")[0].splitlines() == expected.splitlines(), f"Paste {folder}/patches.md"


def misfits(patches, signature_of):
    found = ((target, expects, signature_of(target)) for target, expects in patches)
    return {target for target, expects, takes in found if takes is None or not {*(expects or ())} <= {*takes.split()}}


def test_reading_the_source_agrees_with_importing_it(declared):
    site = Path(sysconfig.get_path("purelib"))
    patches = [(target, expects) for target, expects in declared if target.startswith("verl.")]
    wrong = [("verl.trainer.main_ppo:run_ppo", ["settings"]), ("verl.protocol:DataProto.gone", [])]
    assert misfits(patches + wrong, lambda target: signatures.parameters(site, target)) == {name for name, _ in wrong}


@pytest.mark.parametrize("version", signatures.VERSIONS)
def test_each_patch_fits_the_signatures_of_the_other_versions(declared, version):
    record = json.loads(signatures.RECORD.read_text()).get(version, {})
    patches = [(target, expects) for target, expects in declared if signatures.belongs_to(version, target)]
    assert {target for target, _ in patches} <= record.keys(), "Run `make signatures`"
    unused = UNUSED.get(version, ())
    assert not {target for target in misfits(patches, record.get) if not target.partition(":")[2].startswith(unused)}
