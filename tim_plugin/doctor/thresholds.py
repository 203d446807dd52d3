"""Every limit on k3 and on what counts as reproduced, each with its source."""

from dataclasses import dataclass

from tim_plugin.data.run_info import RunInfo

# Published k3, from arXiv 2510.11370.
REFERENCES = {"a dense model in bf16": 6e-4, "a MoE with routing replay": 7.5e-4, "an unstable MoE": 1.5e-3}

# A tenth of that dense model's, which no fix needs to lower.
NEEDS_NO_FIX_K3 = 6e-5
# A sixth of that dense model's. Below it, no multiple matters to training.
NEGLIGIBLE_K3 = 1e-4
# What NeMo-RL advises to stay under, and what published healthy runs come near.
ORDINARY_K3 = 1e-3
# Twice that, for a MoE whose routes are replayed.
_REPLAYED_K3 = 0.002
# A capture with no routes may be from a MoE with no replay. Granite 3.1 1B in bfloat16 then comes to 0.0035.
ANY_MODEL_K3 = 0.005
# float16 has three more bits than bfloat16, which gives 1/64 of the k3. Experts that flip give 1/8.
_FINER_TYPES = 1 / 5
# One run is reported to have collapsed at 0.013, so no explanation makes a larger k3 than this healthy.
_CEILING_K3 = 0.01
# Times what rounding is measured to give, which is taken from a few hundred tokens.
_ROUNDING_ROOM = 2

# Above this, a gap with no pattern is a fault. GPT-2, whose logits are large, comes near it in bfloat16.
_ALARM_K3 = 0.015
# The same where the engine is quantised and the trainer is not. It leaves room for INT4 weights in a small model.
QUANTIZED_K3 = 0.3
# Below this temperature the limits stop growing, or they would hide real faults.
_COLDEST = 0.5

# A jump is this many times the steps before it, so that a gap which has tripled shows in spite of sampling error.
JUMP_FACTOR = 2
# The step's k3 also has to sum to this. An expert that flips in a shared prompt moves all of a small batch, and gave
# sums of up to 0.12 in healthy runs.
JUMP_LEAST_TOTAL = 0.2
# A creep is this many times the run's first steps, and above the published k3 of a healthy MoE.
CREEP_FACTOR = 4
CREEP_LEAST_K3 = REFERENCES["a MoE with routing replay"]
# A jump or a creep is a suspicion, and becomes a fault at this share of the alarm's limit.
RISE_FAULT_SHARE = 1 / 3
# Below this, a k3 is uncertain by a sixth or more, and says little by itself.
FEW_TOKENS = 150
# Non-finite tokens are dropped and warned of in any case. More than this share of the tokens is a fault.
NON_FINITE_SHARE = 0.01

# A side matches a reference within this many times the mean |d| that rounding is measured to give.
MATCH_TOLERANCE = 2.5
# Otherwise a change reproduces a side if it leaves at most this share of its mean |d|, which is a ninth of its k3.
REPRODUCED_SHARE = 1 / 3


@dataclass(frozen=True)
class MetricScale:
    """Describes how to read a logged measure of the mismatch, where nothing is known of the model or the sampling.

    Attributes:
        factor: a rise is this many times the level before it, and ends above `ordinary`.
        limit: no healthy run stays above it.
        alarm: rounding does not explain even one step above it.
    """

    factor: float
    ordinary: float
    limit: float
    alarm: float


KL_SCALE = MetricScale(3, ORDINARY_K3, ANY_MODEL_K3, _ALARM_K3)
# Of the mean difference of probabilities, which grows as the root of k3. veRL's FAQ expects under 0.005, and takes
# over 0.01 for a fault of the engine.
PROBABILITY_SCALE = MetricScale(2, 0.005, 0.01, 0.02)


@dataclass(frozen=True)
class Limit:
    k3: float
    basis: str

    def __str__(self) -> str:
        return f"{self.k3:.2g}, the limit for {self.basis}"


def healthy_limit(info: RunInfo, is_replayed: bool, rounding_k3: float = 0.0) -> Limit:
    """`rounding_k3` is what 16-bit arithmetic gives with this model, if that was measured."""
    k3 = ANY_MODEL_K3
    basis = "a dense model or MoE in 16 bits"
    if {info.engine_dtype, info.trainer_dtype} <= {"float16", "float32"} and not info.quantization:
        k3 *= _FINER_TYPES
        basis = "a dense model or MoE in float16 or float32"
    elif is_replayed:
        k3 = _REPLAYED_K3
        basis = "a MoE in 16 bits with routing replay"
    if _magnification(info) > 1:
        k3 *= _magnification(info)
        basis += f" at temperature {info.effective_temperature:g}"
    if _ROUNDING_ROOM * rounding_k3 > k3:
        k3 = _ROUNDING_ROOM * rounding_k3
        basis = "this model, from its rounding in bfloat16"
    if k3 >= _CEILING_K3:
        return Limit(_CEILING_K3, "any run, since one has collapsed at 0.013")
    return Limit(k3, basis)


def alarm_k3(info: RunInfo) -> float:
    """Above this, rounding does not explain a gap. Matched quantisation has no allowance."""
    if info.unmatched_quantization:
        return QUANTIZED_K3
    return _ALARM_K3 * _magnification(info)


def _magnification(info: RunInfo) -> float:
    """Errors in the logits are divided by the temperature, so k3 grows with 1 / T²."""
    temperature = min(max(info.effective_temperature, _COLDEST), 1)
    return 1 / temperature**2
