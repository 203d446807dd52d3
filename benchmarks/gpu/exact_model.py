"""Exact mode on a whole model: the rollout against training, both against float64, and what it costs."""

import copy
import functools
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.exact import exact_twin, recompute, roll, transformers_generate, workload
from benchmarks.gpu.sheet import Sheet, Step
from benchmarks.meters import medians
from tests.fixtures.accuracy import differing
from tests.fixtures.models import build
from tests.fixtures.served import Decoder
from tests.fixtures.shapes import SIZES, Shape, Sizes
from tim_plugin import Trajectory, record_routes, replay_routes, score, self_test
from tim_plugin.engine.graphs import Graphs
from tim_plugin.engine.scheduler import Scheduler
from tim_plugin.engine.selftest import enable_graphs

_SAMPLES = 4  # of each prompt, which share its blocks of the cache
# Both paths round to bf16 at the same places, so they lie about equally far from float64. A wrong kernel is far worse.
_ERROR_OVER_STOCK = 2.0
_REPEATS = 3
# Training time over stock's, and the tokens a second that Qwen3-1.7B should sample on an H100.
_TRAINING_TARGET, _ROLLOUT_TARGET = 1.1, 7000


class Pair:
    """One set of weights, on stock kernels and on exact ones."""

    def __init__(self, sheet: Sheet, shape: Shape) -> None:
        self.sizes, self.shape = SIZES[sheet.device], shape
        self.stock = build(shape, sheet.device)
        self.exact = exact_twin(self.stock)
        self.work = workload(self.sizes.decoding // _SAMPLES, self.sizes.longest, _SAMPLES, vocabulary=shape.vocabulary)

    def graphed(self) -> Scheduler:
        engine = Scheduler(self.exact)
        if not enable_graphs(engine, self_test(self.exact)):
            raise RuntimeError("the engine gave up on CUDA graphs, for the reason in its warning")
        return engine


def _reported(trajectories: list[Trajectory]) -> Tensor:
    return torch.cat([torch.tensor(each.rollout_log_probs) for each in trajectories])


def equality(sheet: Sheet, pair: Pair) -> None:
    trajectories = roll(Scheduler(pair.exact), pair.work)
    reported = _reported(trajectories)
    sheet.measured("sampled tokens", sum(sum(each.mask) for each in trajectories))
    sheet.at_most("log-probs that differ in training", differing(recompute(pair.exact, trajectories), reported), 0)
    alone = score(pair.exact, trajectories[:1])[0].cpu()
    sheet.at_most("log-probs that differ in a row alone, with gradients", differing(alone, reported[: len(alone)]), 0)
    chunked = roll(Scheduler(pair.exact, max_step_tokens=pair.sizes.longest // 3), pair.work[: 2 * _SAMPLES])
    sheet.holds("a smaller batch with chunked prompts samples the same", chunked == trajectories[: len(chunked)])
    on_stock = differing(recompute(pair.stock, trajectories), reported)
    sheet.above("control: log-probs that differ in a trainer on stock kernels", on_stock, 0)
    sheet.above("modules that agree in the self-test", len(self_test(pair.exact).trace.rows), pair.shape.layers)
    stock = roll(Scheduler(pair.stock), pair.work)
    sheet.measured(
        "log-probs that differ with stock kernels on both sides",
        differing(recompute(pair.stock, stock), _reported(stock)),
    )


def equality_with_graphs(sheet: Sheet, pair: Pair) -> None:
    engine = pair.graphed()
    # The first rollout captures, and answers each bucket's first step without its graph.
    for run in ("first", "second"):
        trajectories = roll(engine, pair.work)
        changed = differing(recompute(pair.exact, trajectories), _reported(trajectories))
        sheet.at_most(f"log-probs that differ in training, {run} rollout with CUDA graphs", changed, 0)
    sheet.holds("graphs change no token", trajectories == roll(Scheduler(pair.exact), pair.work))
    sheet.holds("graphs stayed in use", _uses_graphs(engine))


@torch.no_grad()
def served_with_graphs(sheet: Sheet, pair: Pair) -> None:
    """The model that vLLM and SGLang run, on pages laid out as vLLM's. A CPU runs the step without a graph."""
    rows = pair.sizes.decoding
    ids = torch.randint(pair.shape.vocabulary, (rows, pair.sizes.longest), device=sheet.device)
    decoder = Decoder.of(pair.stock.config, pair.stock.dtype, ids.device, rows, ids.shape[1])
    decoder.model.load_weights(pair.stock.state_dict().items())
    for name, values in pair.stock.named_buffers():
        decoder.model.get_buffer(name).copy_(values)
    graphs = None if sheet.toy else Graphs(decoder.step, ids.device)
    step = graphs or decoder.step
    logits = []
    for position in range(ids.shape[1]):
        inputs = (ids[:, position], torch.full_like(ids[:, 0], position), decoder.table)
        logits.append(step(*inputs).clone())
    expected = pair.exact(ids, use_cache=False).logits
    sheet.at_most("served logits that differ in training", differing(torch.stack(logits, 1), expected), 0)
    if graphs:
        sheet.holds("the served step stayed in a CUDA graph", graphs.failure is None)
        arms = {"eager": functools.partial(decoder.step, *inputs), "graph": functools.partial(graphs, *inputs)}
        sheet.time(f"a served decode step of {rows} sequences", arms, _REPEATS)


def _uses_graphs(engine: Scheduler) -> bool:
    graphs = getattr(engine.runner, "graphs", None)
    return graphs is not None and graphs.failure is None


def accuracy(sheet: Sheet, pair: Pair) -> None:
    """The first layer's gradient has passed through every other. All take one set of routes, or ties would decide."""
    ids = torch.randint(pair.shape.vocabulary, (2, 2 * pair.sizes.longest), device=sheet.device)
    wide = copy.deepcopy(pair.stock).double().requires_grad_(False)
    routes = None
    if pair.shape.experts:
        wide.set_experts_implementation("eager")  # torch has no grouped matmul in float64
        with record_routes(wide) as recorder:
            wide(ids, use_cache=False)
        routes = recorder.routes

    def results(model: PreTrainedModel) -> tuple[Tensor, Tensor]:
        weight = model.model.layers[0].self_attn.q_proj.weight.requires_grad_()
        with nullcontext() if routes is None else replay_routes(model, routes):
            logits = model(ids, use_cache=False).logits.double()
        log_probs = logits.log_softmax(-1).gather(-1, ids.roll(-1, 1)[..., None])
        return logits.detach(), torch.autograd.grad(log_probs.sum(), weight)[0]

    for name, truth, stock, exact in zip(
        ("logits", "gradient"), *map(results, (wide, pair.stock, pair.exact)), strict=True
    ):
        theirs, ours = (((each - truth).norm() / truth.norm()).item() for each in (stock, exact))
        sheet.measured(f"{name}: error on stock kernels", theirs)
        sheet.at_most(f"{name}: error on exact kernels", ours, _ERROR_OVER_STOCK * theirs)


def training_speed(sheet: Sheet, pair: Pair) -> None:
    rows, length = pair.sizes.rows, pair.sizes.length
    ids = torch.randint(pair.shape.vocabulary, (rows, length), device=sheet.device)

    def step(model: PreTrainedModel) -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    models = {"stock": pair.stock, "exact": pair.exact}
    arms = {name: functools.partial(step, model) for name, model in models.items()}
    seconds = sheet.time(f"forward and backward, {rows} x {length} tokens", arms, _REPEATS)
    sheet.target("exact forward and backward, over stock", seconds["exact"] / seconds["stock"], most=_TRAINING_TARGET)
    sheet.memory("forward and backward", arms)
    with torch.no_grad():
        arms = {name: functools.partial(model, ids, use_cache=False) for name, model in models.items()}
        sheet.time("forward alone", arms, _REPEATS)


def rollout_speed(sheet: Sheet, pair: Pair) -> None:
    _time_rollouts(sheet, pair, {"stock kernels": Scheduler(pair.stock), "exact": Scheduler(pair.exact)})
    _throughput(sheet, pair, Scheduler(pair.exact), "without graphs")


def rollout_speed_with_graphs(sheet: Sheet, pair: Pair) -> None:
    engine = pair.graphed()
    roll(engine, pair.work)  # the cache reaches its size, after which no graph is dropped
    _time_rollouts(sheet, pair, {"exact with graphs": engine})
    _throughput(sheet, pair, engine, "with graphs")
    sheet.holds("graphs stayed in use while timed", _uses_graphs(engine))


def _throughput(sheet: Sheet, pair: Pair, engine: Scheduler, how: str) -> None:
    """With the batch that a server holds, where the comparisons keep to one that transformers decodes quickly."""
    sizes, name = pair.sizes, f"exact rollout {how}, tokens a second"
    work = workload(sizes.serving // _SAMPLES, sizes.longest, _SAMPLES, ragged=False, vocabulary=pair.shape.vocabulary)
    roll(engine, work)  # with the call that `medians` discards, the cache reaches its size and graphs are captured
    seconds = medians({name: functools.partial(roll, engine, work)}, 1 if sheet.toy else _REPEATS)[name]
    rate = sum(tokens for _, tokens in work) / seconds
    if pair.shape.experts:
        sheet.measured(name, rate)
    else:
        sheet.target(name, rate, least=_ROLLOUT_TARGET)


def _time_rollouts(sheet: Sheet, pair: Pair, engines: dict[str, Scheduler]) -> None:
    arms: dict[str, Callable[[], object]] = {"transformers": lambda: transformers_generate(pair.stock, pair.work)}
    arms |= {name: functools.partial(roll, engine, pair.work) for name, engine in engines.items()}
    sheet.time(f"a rollout of {len(pair.work)} sequences", arms, _REPEATS)


def steps(shape_of: Callable[[Sizes], Shape]) -> dict[str, Step]:
    """What is right comes before what is fast, in case time runs out."""

    def run(step: Callable[[Sheet, Pair], None], sheet: Sheet) -> None:
        if sheet.toy and step in (equality_with_graphs, rollout_speed_with_graphs):
            sheet.skipped(step.__name__, "a CPU has no CUDA graphs")
        else:
            step(sheet, Pair(sheet, shape_of(SIZES[sheet.device])))

    checks = (equality, equality_with_graphs, served_with_graphs, accuracy)
    order = (*checks, training_speed, rollout_speed_with_graphs, rollout_speed)
    return {step.__name__: functools.partial(run, step) for step in order}
