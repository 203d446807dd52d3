"""The sizes of Qwen3-1.7B and Qwen3-30B-A3B, and toy sizes in their likeness."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    hidden: int
    intermediate: int  # of one expert, if there are any
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    experts: int = 0
    top_k: int = 0


@dataclass(frozen=True)
class Sizes:
    dense: Shape
    moe: Shape
    rows: int  # of a training micro-batch
    length: int  # of each of its rows
    decoding: int  # sequences in a rollout
    serving: int  # sequences in a rollout whose throughput is measured
    longest: int  # of their prompts, and of their answers
    batch: tuple[int, int]  # the log-probs that one step corrects

    @property
    def tokens(self) -> int:
        return self.rows * self.length


_QWEN3 = Shape(vocabulary=151_936, hidden=2048, intermediate=6144, layers=28, heads=16, kv_heads=8, head_width=128)
# Four of its 48 layers, so that a float64 copy fits beside them in 80 GB.
_QWEN3_MOE = replace(_QWEN3, intermediate=768, layers=4, heads=32, kv_heads=4, experts=128, top_k=8)
_TOY = Shape(vocabulary=512, hidden=64, intermediate=96, layers=2, heads=4, kv_heads=2, head_width=16)
_TOY_MOE = replace(_TOY, intermediate=32, kv_heads=1, experts=8, top_k=2)

# By device.
SIZES = {
    "cuda": Sizes(_QWEN3, _QWEN3_MOE, rows=4, length=1024, decoding=32, serving=256, longest=160, batch=(512, 8192)),
    "cpu": Sizes(_TOY, _TOY_MOE, rows=2, length=40, decoding=8, serving=8, longest=20, batch=(32, 64)),
}
