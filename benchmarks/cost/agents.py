"""The agent-loop workers: each trajectory's token check and routes, as soon as it is finished."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.cost import batches
from benchmarks.cost.workload import WORKLOADS, Cost, Growth, Workload
from benchmarks.meters import medians, peak_resident_bytes
from tim_plugin.data.calls import EngineCall
from tim_plugin.data.passthrough import audit, reencoding_differs
from tim_plugin.data.routes import validate_routes

# veRL's default. Each has one thread for torch.
_WORKERS = 8
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M"


@functools.cache
def _text() -> tuple[object, list[int]]:
    """A real tokenizer, and its ids for English with code in it: this project's docs."""
    tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER)
    pages = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    return tokenizer, tokenizer.encode("".join(page.read_text() for page in pages), verbose=False)


def _parts(workload: Workload, length: int) -> dict[str, tuple[Callable[[], object], int]]:
    """For a response of that length: each part's work, and the bytes that it is given."""
    (tokenizer, text), prompt, layout = _text(), workload.prompt, workload.layout
    ids, mask = text[: prompt + length], [0] * prompt + [1] * length
    given = batches.routes(layout, len(ids) - 1).numpy().astype(np.uint8)  # as vLLM returns them

    def check_tokens() -> None:
        audit(ids, mask, [EngineCall(ids[:prompt], ids[prompt:], 0)])
        reencoding_differs(tokenizer, ids)

    def check_routes() -> None:
        (call := EngineCall(ids[:prompt], ids[prompt:], 0)).keep_routes(given, [])
        validate_routes(call.routes(), layout, mask)

    return {
        "tokens: check and re-encoding": (check_tokens, 8 * len(ids)),
        "routes: validation": (check_routes, given.nbytes),
    }


def _times(workload: Workload, length: int) -> dict[str, float]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return medians({name: call for name, (call, _) in _parts(workload, length).items()}, 5)
    finally:
        torch.set_num_threads(threads)


def costs(workload: Workload) -> list[Cost]:
    mean, rows, found = workload.sampled // workload.rows, workload.rows / _WORKERS, []
    usual, longest = _times(workload, mean), _times(workload, workload.longest)
    at_the_limit = batches.response_lengths(workload).count(workload.longest) / _WORKERS
    for name, (call, size) in _parts(workload, workload.longest).items():
        peak, moved = peak_resident_bytes(call), size * workload.tokens / (workload.prompt + workload.longest)
        basis = f"scaled from one row of the mean length, to {rows:.0f} for each of {_WORKERS} workers"
        found.append(Cost(name, usual[name] * rows, peak, moved, basis, beside=True))
        basis = f"scaled from one row at the limit, to the {at_the_limit:.1f} that end each worker's rollout"
        found.append(Cost(f"{name}, of the last rows", longest[name] * at_the_limit, peak, size * at_the_limit, basis))
    return found


def growth() -> list[Growth]:
    usual, tenfold = (_times(WORKLOADS[1], length - WORKLOADS[1].prompt) for length in (3277, 32_770))
    return [Growth(name, "length", "s", usual[name], tenfold[name]) for name in usual]
