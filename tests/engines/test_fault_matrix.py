"""Real runs on two training ranks and an engine of two, in which each of the plugin's calls goes wrong in turn."""

import math
from dataclasses import dataclass

import pytest

from tests.engines import tiny_moe
from tests.engines.stacks import GPU_LIKE_VLLM, SGLANG, TWO_CORES
from tests.runs import fault_matrix
from tests.runs.fault_matrix import DIAGNOSIS, MODES, WITHIN_A_STEP
from tests.training import ACTOR, ROLLOUT, SMALL, Run, train

pytestmark = pytest.mark.slow
STACKS = {"vllm": (GPU_LIKE_VLLM,), "sglang": (SGLANG, TWO_CORES)}
SETTINGS = SMALL | {
    "trainer.n_gpus_per_node": 2,
    f"{ROLLOUT}.tensor_model_parallel_size": 2,
    f"{ROLLOUT}.temperature": 0.7,
    f"{ACTOR}.optim.lr": 1e-4,
    "data.max_response_length": 6,
    "++tim.diagnose.rows": 2,
}
# Rounding to bf16 gives about 2e-4 here, and without routing replay up to ten times that.
SMALL_K3 = 0.01


@dataclass
class Matrix:
    run: Run
    recipe: str
    engine: str
    cases: list[str]

    def steps_of(self, case):
        """The metrics of the step with the fault, and of the next, which reports on the first one's sync."""
        step = 2 * self.cases.index(case) + 1
        return self.run.steps[step], self.run.steps[step + 1]


def in_ci(recipe, engine):
    return [
        *("_install_agents:fails", "loss.install:late", "alignment.install:oom", "scoring:oom"),
        *(
            "weighing:oom",
            "_drain:fails",
            "fingerprint:late",
            "fingerprints:fails",
            "live.decode:late",
            "live.layer:oom",
        ),
        "repair.sync:oom",
    ]


def in_full(recipe, engine):
    cases = [f"{call}:{mode}" for call in fault_matrix.calls(recipe, engine) for mode in MODES]
    return [*cases, *DIAGNOSIS, *["live.scoring:oom"] * (engine == "vllm")]


@pytest.fixture(
    scope="module",
    params=[
        ("auto", "vllm", in_ci),
        *(
            pytest.param((recipe, engine, in_full), marks=pytest.mark.sweep)
            for recipe in ("monitor", "auto")
            for engine in STACKS
        ),
    ],
    ids=lambda case: f"{case[0]}-{case[1]}-{case[2].__name__}",
)
def matrix(request, tmp_path_factory):
    recipe, engine, choose = request.param
    folder = tmp_path_factory.mktemp("faults")
    cases = choose(recipe, engine)
    tiny_moe.write_model(model := folder / "saved")
    lost = [str(2 * index + 1) for index, case in enumerate(cases) if case.startswith("repair")]
    faults = {"CALL_FAULTS": " ".join(cases), "LOST_SYNCS": " ".join(lost)}
    options = {"stacks": STACKS[engine], "watchers": ["call_faults", "broken_sync"], "env": faults}
    run = train(folder, model, f"+tim={recipe}", steps=2 * len(cases) + 1, settings=SETTINGS, **options)
    return Matrix(run, recipe, engine, cases)


def test_every_step_trains(matrix):
    norms = matrix.run.metric("actor/grad_norm")
    assert len(norms) == 2 * len(matrix.cases) + 1
    assert all(0 <= norm < math.inf for norm in norms)
    assert sum(norm > 0 for norm in norms) > len(norms) / 2


def test_each_fault_took_place_and_the_matrix_has_every_call(matrix):
    fired, made = (set((matrix.run.folder / name).read_text().split()) for name in ("fired.txt", "calls.txt"))
    assert set(matrix.cases) <= fired
    assert made - {case.partition(":")[0] for case in in_full(matrix.recipe, matrix.engine)} == {"abort"}


def test_each_failure_is_counted(matrix):
    silent = []
    for case in matrix.cases:
        call, _, mode = case.partition(":")
        if call.startswith("live") or (mode == "late" and call in WITHIN_A_STEP):
            continue
        names = ("tim/errors", "tim/guard/errors", "tim/fallback_row_ratio")
        if not any(metrics.get(name) for metrics in matrix.steps_of(case) for name in names):
            silent.append(case)
    assert not silent


def test_no_fault_disturbs_the_step_after_it_or_raises_an_alarm(matrix):
    assert not any(matrix.run.metric("tim/guard/anomalies"))
    for case in matrix.cases:
        _, after = matrix.steps_of(case)
        assert 0 < after["tim/k3"] < SMALL_K3, case
        assert after["tim/fallback_row_ratio"] == 0, case


def test_each_lost_sync_is_repaired_all_the_same(matrix):
    for case in matrix.cases:
        _, after = matrix.steps_of(case)
        assert after["tim/guard/repairs"] == case.startswith("repair"), case


def test_the_sync_check_resumes_after_each_fault(matrix):
    """On a CPU, SGLang pads these experts so that its second rank holds only zeros, which proves nothing."""
    ratios = matrix.run.metric("tim/guard/sync_verified_ratio")[::2]
    assert ratios[0] == 1 or (matrix.engine == "sglang" and ratios[0] > 0)
    assert ratios == [ratios[0]] * (len(matrix.cases) + 1)


def test_a_feature_that_could_not_be_set_up_is_off_and_says_so(matrix):
    if matrix.recipe != "auto":
        assert not any(name.startswith("tim/fallback/") for step in matrix.run.steps.values() for name in step)
        return
    for call, features in (
        ("alignment.install", {"fp32_lm_head", "routing_replay"}),
        ("loss.install", {"tis"}),
        ("_install_agents", {"routing_replay"}),
    ):
        for case in (case for case in matrix.cases if case.startswith(f"{call}:")):
            _, after = matrix.steps_of(case)
            assert {name.removeprefix("tim/fallback/") for name in after if "/fallback/" in name} == features, case
            assert ("tim/rerouted_ratio" in after) == ("routing_replay" not in features), case
    assert "Turned off for the rest of this run: routing_replay, fp32_lm_head" in matrix.run.log
