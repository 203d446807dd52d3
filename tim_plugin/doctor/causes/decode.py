"""The engine's decoding gives other log-probs than its own prefill."""

from tim_plugin.data.findings import Finding
from tim_plugin.doctor.cause import Cause
from tim_plugin.doctor.live.comparisons import Comparisons

NAME = "decode"
_FIX = (
    "Look at what only decoding uses: the KV cache and its type, CUDA graphs (actor_rollout_ref.rollout.enforce_eager="
    "true turns them off), speculative decoding and the attention backend's decode kernel."
)


def in_rollout(compared: Comparisons) -> Finding | None:
    location = compared.experiments.location
    if not compared.decode_gap and not compared.differs_in("decode"):
        return None
    evidence = "The engine's prefill matches the trainer, and its decoding does not."
    if compared.decode_gap:
        evidence += f" New tokens are a mean |d| of {compared.decode_gap:.2g} from its own prefill of them."
    module = None
    if location and compared.differs_in("decode"):
        evidence += f" {location.summary}"
        module = location.module
    return Finding(NAME, "engine", compared.fits["engine"].distance / compared.gap, evidence, _FIX, module=module)


CAUSE = Cause(NAME, from_live={"rollout": in_rollout})
