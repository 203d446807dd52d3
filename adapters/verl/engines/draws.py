"""What vLLM's and SGLang's records of a draw share: their limits at start-up, and their form in veRL's answer."""

from collections.abc import Mapping
from typing import Any

from tim_adapters.verl.fields import SETS_FIELD, TOP_FIELD
from tim_adapters.verl.settings import Launch
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.set_codec import encode_sets, encode_top
from tim_plugin.engine.sampler import Sampling
from tim_plugin.remote.draws import Recording, SamplerOutput

# The top-k of a launch that has only top-p. Neither engine records a set with no bound.
SET_LIMIT = 256


def sampling_of(params: Mapping[str, Any]) -> Sampling:
    return Sampling(params.get("temperature", 1.0), params.get("top_p", 1.0), max(params.get("top_k") or 0, 0))


def recording(launch: Launch, has_own_sets: bool) -> Recording:
    sets = launch.tim.sampling_replay == "kept_set"
    is_native = sets and has_own_sets and launch.truncates and not launch.tim.exact
    return Recording(sets, launch.top_log_probs, is_native, launch.tim.exact)


def derive(launch: Launch, speculates: bool) -> None:
    keeps_sets = launch.tim.sampling_replay == "kept_set"
    switches: tuple[str, ...]
    if keeps_sets:
        switches = ("sampling_replay", "score_centering")
    else:
        switches = ("score_centering",)
    if speculates:
        launch.refuse(
            switches,
            "speculative decoding, with which recording kept sets or top log-probs is untested",
            "Turn that off",
        )
    if launch.get("rollout.disaggregation.enabled"):
        launch.refuse(
            switches, "disaggregation, with which recording kept sets or top log-probs is untested", "Turn that off"
        )
    if keeps_sets and launch.truncates and launch.get("rollout.top_k") <= 0:
        launch.set("rollout.top_k", SET_LIMIT)


def as_fields(draws: SamplerOutput, recording: Recording, sampling: Sampling) -> dict[str, str]:
    fields = {}
    if recording.top:
        fields[TOP_FIELD] = encode_top(draws.top(recording.top))
    if draws.sets is not None:
        fields[SETS_FIELD] = encode_sets(draws.sets)
    elif recording.sets and not sampling.truncates:
        fields[SETS_FIELD] = encode_sets(SamplingSets.whole(len(draws.tokens)))
    return fields
