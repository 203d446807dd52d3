"""How a run samples and scores, as captures and the run's record store it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunInfo:
    """None is a setting that is off, or was not recorded.

    Attributes:
        max_lag: how many versions the engine may be behind the trainer, if that is bounded.
        quantization: the engine's, of its weights or else of its KV cache.
        matched_quantization: the format in which the trainer rounds its weights as the engine does.
        kv_cache_dtype: that of a KV cache in fewer than 16 bits.
        sampling_replay: whether both sides' log-probs are normalised over the same tokens.
    """

    temperature: float | None = None
    top_p: float = 1.0
    top_k: int = 0
    max_lag: int | None = None
    quantization: str | None = None
    fp32_lm_head: bool = False
    matched_quantization: str | None = None
    kv_cache_dtype: str | None = None
    engine_dtype: str | None = None
    trainer_dtype: str | None = None
    sampling_replay: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "top_k", max(self.top_k or 0, 0))  # frameworks turn it off with 0, -1 or None

    @property
    def effective_temperature(self) -> float:
        """Returns what the logits are divided by. Greedy decoding reports the plain log-probs."""
        return self.temperature or 1.0

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @property
    def unmatched_quantization(self) -> str | None:
        """Returns what the engine rounds and the trainer does not."""
        if self.quantization and not self.matched_quantization:
            return self.quantization
        return self.kv_cache_dtype and f"{self.kv_cache_dtype} KV cache"
