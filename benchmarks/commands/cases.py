"""What is timed. A name that ends in "x10" is the case before it, on ten times the input."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.commands.inputs import FAULTS, MODEL, console_log, random_capture, sampled_capture
from benchmarks.commands.process import TIM

_DRY_RUN = "import runpy; runpy.run_module('verl.trainer.main_ppo', run_name='__main__', alter_sys=True)"
_WITHOUT_PLUGIN = "import os; os.environ['VERL_USE_EXTERNAL_PLUGINS'] = 'none'; "
# The proxy starts, and answers conversations of four turns from an engine that takes no time.
_PROXY = """
import json, tempfile, urllib.request
from benchmarks.proxy import stand_in
with stand_in.engine() as engine, tempfile.TemporaryDirectory() as folder, stand_in.proxy(engine, folder) as (url, _):
    for session in range(int(sys.argv[1])):
        messages = []
        for turn in range(4):
            messages.append({"role": "user", "content": f"Question {session}.{turn}"})
            body = json.dumps({"messages": messages}).encode()
            reply = urllib.request.urlopen(f"{url}/sessions/s{session}/v1/chat/completions", body)
            messages.append(json.load(reply)["choices"][0]["message"])
"""


class Case(NamedTuple):
    """`arguments` writes any input that is missing, so it is called only for a case that runs."""

    name: str
    arguments: Callable[[], Sequence[object]] = tuple
    program: str = TIM


def cases(folder: Path) -> Iterator[Case]:
    def scaled(name: str, arguments: Callable[[int], Sequence[object]], program: str = TIM) -> Iterator[Case]:
        yield Case(name, lambda: arguments(1), program)
        yield Case(f"{name} x10", lambda: arguments(10), program)

    def rescore(fault: str, rows: int = 16, prompt_repeats: int = 1) -> Callable[[], Sequence[object]]:
        return lambda: ["doctor", sampled_capture(folder, fault, rows, prompt_repeats), "--model", MODEL]

    def gate(option: str, scale: int) -> list[object]:
        sizes = ["--sequences", 64 * scale] if option == "--save" else []
        return ["probe", MODEL, option, folder / f"baseline-{scale}.json", *sizes]

    def dry_run(scale: int) -> list[object]:
        layers = f"+actor_rollout_ref.model.override_config.num_hidden_layers={30 * scale}"
        model = [f"actor_rollout_ref.model.path={MODEL}", layers, "actor_rollout_ref.rollout.name=vllm"]
        return [*model, "hydra.output_subdir=null", f"hydra.run.dir={folder}", "+tim@tim=auto", "++tim.dry_run=true"]

    yield Case("start: import tim_plugin", program="import tim_plugin")
    yield Case("start: its functions", program="from tim_plugin import correct")
    yield Case("start: tim --help", lambda: ["--help"])
    yield Case("start: tim recipes", lambda: ["recipes"])
    yield Case("start: tim env", lambda: ["env"])
    yield Case("start: veRL alone", program=f"{_WITHOUT_PLUGIN}import verl.trainer.main_ppo")
    yield Case("start: veRL with the plugin", program="import verl.trainer.main_ppo")
    yield from scaled("dry run, layers", dry_run, _DRY_RUN)
    yield from scaled("doctor, steps", lambda scale: ["doctor", random_capture(folder, 4 * scale, 2048)])
    yield from scaled("doctor, tokens", lambda scale: ["doctor", random_capture(folder, 4, 2048 * scale)])
    yield from scaled("calibrate, steps", lambda scale: ["calibrate", random_capture(folder, 4 * scale, 2048)])
    yield from scaled("post-mortem, steps", lambda scale: ["doctor", console_log(folder, 2000 * scale)])
    yield from scaled("proxy, sessions", lambda scale: [256 * scale], _PROXY)
    yield from (Case(f"doctor --model, {fault}", rescore(fault)) for fault in FAULTS)
    yield Case("doctor --model, temperature, rows x10", rescore("temperature", rows=160))
    yield Case("doctor --model, temperature, prompts x10", rescore("temperature", prompt_repeats=10))
    yield from scaled(
        "calibrate --model, rows",
        lambda scale: ["calibrate", sampled_capture(folder, "temperature", 16 * scale, 1), "--model", MODEL, "--force"],
    )
    yield from scaled("locate, sequences", lambda scale: ["locate", MODEL, "--sequences", 8 * scale])
    yield from scaled("probe, sequences", lambda scale: ["probe", MODEL, "--sequences", 16 * scale])
    yield from scaled("gate --save, sequences", lambda scale: gate("--save", scale))
    yield from scaled("gate --baseline, sequences", lambda scale: gate("--baseline", scale))
