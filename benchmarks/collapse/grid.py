"""The frozen setting, and what varies: the model, the objective, the arm and the seed."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

from tim_plugin import TimError


@dataclass(frozen=True)
class Setting:
    """Chosen on seeds 0 and 1. The results come from other seeds."""

    steps: int = 160
    batch: int = 128
    reinforce_rate: float = 6e-4
    grpo_rate: float = 2.5e-4
    # Supervised training stops short of the longest prompts, which leaves RL something to learn.
    supervised_steps: int = 300
    supervised_longest: int = 9
    longest: int = 12
    # The share of the starting model's sequences that a rejection threshold is set to drop.
    rejected_share: float = 0.1
    judge_every: int = 20
    judged_prompts: int = 256

    def learning_rate(self, objective: str) -> float:
        return self.grpo_rate if objective == "grpo" else self.reinforce_rate

    def __post_init__(self) -> None:
        rules = {
            "batch": (self.batch % 16 == 0, "a multiple of 16, for two mini-batches of whole groups"),
            "steps": (self.steps % max(self.judge_every, 1) == 0, "a multiple of --judge-every"),
            "rejected_share": (self.rejected_share < 1, "below 1"),
            "longest": (3 <= self.longest <= 30, "from 3 to 30"),
            "supervised_longest": (3 <= self.supervised_longest <= 30, "from 3 to 30"),
        }
        for name, value in asdict(self).items():
            holds, expected = rules.get(name, (True, "")) if 0 < value < float("inf") else (False, "a number above 0")
            if not holds:
                raise TimError(f"--{name.replace('_', '-')} is {value}; expected {expected}")


class Objective(NamedTuple):
    estimator: str  # veRL's `algorithm.adv_estimator`
    group: int
    mini_batches: int


class Arm(NamedTuple):
    """`recipe` is one or several, with commas. The engine computes in bf16, on weights rounded to `quantization`."""

    recipe: str
    quantization: str | None = "int4"
    calibrated: bool = True  # False takes a published threshold
    stock: bool = False  # veRL's own TIS and rejection make the weights


class Run(NamedTuple):
    model: str
    objective: str
    arm: str
    seed: int

    @property
    def name(self) -> str:
        return ".".join(map(str, self))


MODELS = ("moe", "dense")
OBJECTIVES = {"reinforce": Objective("reinforce_plus_plus", 1, 1), "grpo": Objective("grpo", 8, 2)}
TITLES = {"moe": "MoE", "dense": "dense", "reinforce": "REINFORCE", "grpo": "GRPO"}
_PAPER = ("srs-k3-corr-ratio", "srs-k3-ppo-ratio", "tis-srs-k1-corr-ratio", "tis-srs-k3-corr-ratio")
GATES = ("kpop", "ipo", "dppo-tv", "dppo-kl", "flash-reinforce", "geo-mask", "tis-veto")
RECENT = ("match-quantization", "score-centering", "score-centering-tis", "score-centering-mis", *GATES)
ARMS = {
    "exact": Arm("exact", None),
    "uncorrected": Arm("monitor"),
    **{name: Arm(name) for name in ("bypass", "tis", *_PAPER, "m2po", "opsm", "moe")},
    "verl-tis-rejection": Arm("monitor", stock=True),
    "uncorrected-bf16": Arm("monitor", None),
    "uncorrected-fp8": Arm("monitor", "fp8"),
    "paper-threshold": Arm("tis-srs-k3-corr-ratio", calibrated=False),
    **{name: Arm(name, calibrated=False) for name in RECENT},
}
# These run on the first model and objective alone, where the uncorrected run fails.
_CONTROLS = ("uncorrected-bf16", "uncorrected-fp8", "paper-threshold", *RECENT)
# What the uncalibrated arms put in the place of their recipe's `auto`.
PUBLISHED = {
    "paper-threshold": {"sequence_rejection": {"threshold": 0.001}},
    "flash-reinforce": {"divergence_gate": {"threshold": 0.003}},
    "geo-mask": {"ratio_gate": {"lower": 0.999, "upper": 1.001}},
}
SEEDS = (101, 102, 103)


def runs(seeds: tuple[int, ...] = SEEDS) -> list[Run]:
    """Seed by seed, so that an interrupted grid is a smaller whole one."""
    cells = [(model, objective) for objective in OBJECTIVES for model in MODELS]
    return [
        Run(model, objective, arm, seed)
        for seed in seeds
        for model, objective in cells
        for arm in ARMS
        if (arm not in _CONTROLS or (model, objective) == cells[0]) and (arm != "moe" or model == "moe")
    ]
