"""One rollout: tokens, mask and log-probs, always in step."""

from collections.abc import Sequence
from dataclasses import dataclass

from tim_plugin.errors import TimError


@dataclass
class Trajectory:
    """Sequences of one length, prompt included.

    `mask[i]` is 1 where the policy sampled token i. There, `rollout_log_probs[i]` is
    log p(token i | tokens before i) and `weight_versions[i]` is the version of the weights that sampled it.
    Elsewhere they are 0 and None.
    """

    token_ids: Sequence[int]
    mask: Sequence[int]
    rollout_log_probs: Sequence[float]
    weight_versions: Sequence[int | None] | None = None

    def __post_init__(self) -> None:
        for name in ("mask", "rollout_log_probs", "weight_versions"):
            values = getattr(self, name)
            if values is not None and len(values) != len(self.token_ids):
                raise TimError(f"{name} has {len(values)} entries for {len(self.token_ids)} token ids")
        if len(self.mask) and self.mask[0]:
            raise TimError("mask[0] is 1, but the first token has no context to be sampled from: include the prompt")

    def __len__(self) -> int:
        return len(self.token_ids)
