"""Real runs in which syncs are lost: once, on one rank alone, and from some version on for good."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3Config

from tests.engines import tiny_moe
from tests.engines.events import events
from tests.engines.stacks import ENGINES, GPU_LIKE_SGLANG, GPU_LIKE_VLLM, SGLANG, TWO_CORES, VLLM
from tests.engines.test_served_lora import LORA, OPTIONS
from tests.engines.trainer_stacks import MEGATRON
from tests.training import ACTOR, REPEATABLE, ROLLOUT, SMALL, train
from tim_plugin.cli.demo import as_overrides
from tim_plugin.data.record import read_record, record_files

pytestmark = [pytest.mark.slow, pytest.mark.sweep]
# A step at this rate moves the policy so far that a batch from the last version's weights shows at once.
SETTINGS = SMALL | {f"{ACTOR}.optim.lr": 5e-3, f"{ROLLOUT}.temperature": 1.5, f"{ACTOR}.entropy_coeff": 0.01}
SOUND_K3 = 0.002
TWO_RANKS = ("trainer.n_gpus_per_node=2", f"{ROLLOUT}.tensor_model_parallel_size=2")
SEPARATE = (
    "trainer.v1.trainer_mode=separate_async",
    "trainer.v1.separate_async.parameter_sync_step=1",
    f"{ROLLOUT}.nnodes=1",
)
DELTAS = *SEPARATE, f"{ROLLOUT}.checkpoint_engine.backend=delta_sharded", "trainer.n_gpus_per_node=2"


def run_with(folder, stacks, *overrides, steps, watchers=(), is_dense=False, **faults):
    tiny_moe.write_model(folder / "saved")
    if is_dense:
        moe = AutoConfig.from_pretrained(folder / "saved").to_dict()
        sizes = {key: moe[key] for key in Qwen3Config().to_dict().keys() & moe.keys() - {"model_type", "architectures"}}
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(Qwen3Config(**sizes)).save_pretrained(folder / "saved")
    options = {"stacks": stacks, "watchers": ["broken_sync", *watchers], "env": faults}
    return train(folder, folder / "saved", "+tim=auto", *overrides, steps=steps, settings=SETTINGS, **options)


def incidents(run):
    record = read_record(record_files(run.folder / "checkpoints"), [])
    return sorted({(incident.first_step, incident.last_step, incident.state) for incident in record.incidents})


def assert_repaired(run, steps):
    """`steps` are those that sample from the lost syncs."""
    assert incidents(run) == [(step, step, "repaired") for step in steps]
    assert [step for step, metrics in run.steps.items() if metrics["tim/guard/repairs"]] == steps
    assert not any(run.metric("tim/guard/status"))
    assert not any(run.metric("tim/guard/errors"))
    current = [metrics["tim/k3_on_policy"] for metrics in run.steps.values() if "tim/k3_on_policy" in metrics]
    assert max(current) < SOUND_K3


@pytest.mark.parametrize("stacks", [(GPU_LIKE_VLLM,), (SGLANG, TWO_CORES)], ids=["vllm", "sglang"])
def test_lost_once_lost_on_one_rank_and_broken_for_good(tmp_path, stacks):
    run = run_with(tmp_path, stacks, *TWO_RANKS, steps=10, LOST_SYNCS="1 3@1", BROKEN_FROM="5")
    assert incidents(run) == [(2, 2, "repaired"), (4, 4, "repaired"), (6, 11, "open")]
    assert run.metric("tim/guard/repairs") == [0, 1, 0, 1, 0, 0, 0, 0, 0, 0]
    assert run.metric("tim/guard/status") == [0] * 5 + [2] * 5
    k3 = run.metric("tim/k3")
    assert max(k3[:5]) < SOUND_K3 < min(k3[5:])
    assert "on rank 1" in next(line for line in run.log.splitlines() if "Incident opens at step 4" in line)
    if GPU_LIKE_VLLM in stacks:  # each rank had given up its memory before each of 11 syncs and 7 repeats
        assert sum(wake["tag"] == "weights" for wake in events(tmp_path, "wake")) == 2 * (11 + 7)


@pytest.mark.parametrize("stack", [GPU_LIKE_VLLM, GPU_LIKE_SGLANG], ids=["vllm", "sglang"])
def test_colocated_async(tmp_path, stack):
    run = run_with(tmp_path, [stack], "trainer.v1.trainer_mode=colocate_async", steps=4, LOST_SYNCS="0 2")
    assert_repaired(run, [1, 3])


@pytest.mark.parametrize("stack", [VLLM, SGLANG], ids=["vllm", "sglang"])
def test_engines_with_devices_of_their_own(tmp_path, stack):
    run = run_with(tmp_path, [stack], *SEPARATE, f"{ROLLOUT}.checkpoint_engine.backend=tim", steps=4, LOST_SYNCS="2")
    assert_repaired(run, [3])


@pytest.mark.parametrize("engine", OPTIONS)
def test_an_adapter_and_the_base_weights_beside_it(tmp_path, engine):
    """With dense layers, since vLLM passes over the experts among base weights."""
    overrides = as_overrides(LORA | OPTIONS[engine])
    run = run_with(tmp_path, [ENGINES[engine]], *overrides, steps=4, is_dense=True, LOST_SYNCS="0 2")
    assert_repaired(run, [1, 3])


@pytest.mark.parametrize("stack", [GPU_LIKE_VLLM, SGLANG], ids=["vllm", "sglang"])
def test_megatron(tmp_path, stack):
    assert_repaired(run_with(tmp_path, [stack, MEGATRON], steps=3, LOST_SYNCS="1"), [2])


def test_a_lost_delta(tmp_path):
    run = run_with(tmp_path, [SGLANG], *DELTAS, steps=5, watchers=["cpu_deltas"], is_dense=True, LOST_SYNCS="2")
    assert_repaired(run, [3])
    assert min(run.metric("tim/guard/sync_verified_ratio")) > 0
    assert run.steps[4]["checkpoint_engine/changed_ratio"] < 1  # deltas go on after the repair


def test_the_deltas_of_packed_experts_that_never_reach_sglang(tmp_path):
    """veRL 0.9.1 splits FSDP's packed experts for a whole sync, and not for a delta."""
    run = run_with(tmp_path, [SGLANG], *DELTAS, steps=3, watchers=["cpu_deltas"])
    assert incidents(run) == [(step, step, "repaired") for step in (2, 3, 4)]
    assert "still holds version 0 of model.layers.0.mlp.experts.0.w13_weight" in run.log


def test_the_built_in_engine_ends_with_the_weights_of_an_unbroken_run(tmp_path):
    finals = []
    for name, lost in (("unbroken", ""), ("repaired", "1 3@1")):
        (tmp_path / name).mkdir()
        overrides = *REPEATABLE, "trainer.n_gpus_per_node=2", f"{ROLLOUT}.agent.num_workers=1"
        run = run_with(tmp_path / name, [], *overrides, steps=5, watchers=["spy"], LOST_SYNCS=lost)
        finals.append(run.updates[-1]["after"])
    assert_repaired(run, [2, 4])
    assert not torch.equal(finals[0]["lm_head.weight"], run.updates[0]["after"]["lm_head.weight"])
    torch.testing.assert_close(finals[0], finals[1], rtol=0, atol=0)
