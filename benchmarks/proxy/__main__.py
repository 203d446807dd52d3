"""The proxy's cost in time and memory, and what it keeps through a crash. Each turn is written to --capture."""

import argparse
import asyncio
import functools
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.hardware import describe
from benchmarks.proxy import memory, speed
from tests.fixtures.proxy import crashes, crowd, stand_in


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proxy", description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="default: %(default)s")
    kills = parser.parse_args().kills
    print(describe())
    with stand_in.engine() as engine, tempfile.TemporaryDirectory() as folder:
        tokenizer = AutoTokenizer.from_pretrained(stand_in.MODEL, clean_up_tokenization_spaces=False)
        with stand_in.proxy(engine, Path(folder, "speed")) as (proxy, process):
            speed.added_time(proxy, engine, tokenizer)
            speed.too_long(proxy, process.pid, tokenizer)
            asyncio.run(speed.concurrent(proxy, tokenizer))
        result = crashes.crash(functools.partial(stand_in.proxy, engine, Path(folder, "crashes")), kills)
        print(f"{kills} times kill -9: {result.found} of {result.answered} answered turns are there")
    for hard in (4096, 1024):
        _crowded(hard)
    asyncio.run(speed.long_conversation(tokenizer))
    asyncio.run(memory.held(tokenizer))


def _crowded(hard: int) -> None:
    with (
        stand_in.engine(seconds=1) as engine,
        tempfile.TemporaryDirectory() as folder,
        stand_in.proxy(engine, Path(folder), (1024, hard)) as (proxy, _),
    ):
        started = time.perf_counter()
        result = asyncio.run(crowd.crowd(proxy))
        seconds = time.perf_counter() - started
    print(
        f"open files 1024, hard limit {hard}: {result.whole} of 1024 sessions of two 1 s turns whole, "
        f"{result.failures} requests failed, in {seconds:.1f} s"
    )


if __name__ == "__main__":
    main()
