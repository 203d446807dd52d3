"""How a run samples, as captures record it and as the guard takes it into account."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Facts:
    """`max_lag` is how many versions the engine may be behind the trainer, if that is bounded."""

    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    max_lag: int | None = None
    quantization: str | None = None
    fp32_lm_head: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "top_k", max(self.top_k or 0, 0))  # frameworks turn it off with 0, -1 or None
