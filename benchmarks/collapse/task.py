"""Sorting digits. The reward is 1 for the whole answer, and 0 otherwise."""

import random
from collections.abc import Sequence

# veRL expects any Qwen tokenizer to have this end token and a newline.
WORDS = ["<pad>", "<|im_end|>", "=", "\n", *"0123456789", "<unk>"]
PAD, END, EQUALS, ZERO, UNKNOWN = map(WORDS.index, ("<pad>", "<|im_end|>", "=", "0", "<unk>"))
_SHORTEST = 3


def prompts(count: int, longest: int, seed: str) -> list[list[int]]:
    rng = random.Random(seed)
    return [[ZERO + rng.randrange(10) for _ in range(rng.randint(_SHORTEST, longest))] + [EQUALS] for _ in range(count)]


def answer(prompt: Sequence[int]) -> list[int]:
    return [*sorted(prompt[:-1]), END]


def text(token_ids: Sequence[int]) -> str:
    """Without special tokens, as veRL hands it to a reward function."""
    return " ".join(WORDS[token] for token in token_ids if token not in (PAD, END, UNKNOWN))


def compute_score(solution_str: str, ground_truth: str, **_: object) -> float:
    """veRL's reward function."""
    return float(solution_str == ground_truth)


def reward(prompt: Sequence[int], token_ids: Sequence[int]) -> float:
    """`token_ids` is the prompt followed by what was sampled."""
    return compute_score(text(token_ids[len(prompt) :]), text(answer(prompt)))
