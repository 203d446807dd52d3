"""Each turn keeps its own sampling settings, and the sets that its tokens were drawn from."""

import asyncio
import math
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.proxy.scripted import ABORT, Talk, spell
from tests.proxy.styles import style
from tests.proxy.test_journal import HEADER
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.engine.sampler import Sampling
from tim_plugin.proxy import engines
from tim_plugin.proxy.engines import BuiltinEngine, HttpEngine
from tim_plugin.proxy.journal import Journal, read_journal
from tim_plugin.proxy.turns import records
from tim_plugin.remote.client import Refused
from tim_plugin.remote.protocol import Answer, KeptSets, Query

ASKED = {"role": "user", "content": "sum"}
PROBS = [0.4, 0.3, 0.1, 0.08, *(0.06 / 2**rank for rank in range(60))]


def test_turns_at_different_temperatures_each_keep_their_own():
    talk, messages = Talk(style("chatml").tokenizer), []
    for temperature in (0.7, 0.2, 0.7):
        messages += [ASKED, talk.ask([*messages, ASKED], "42", temperature=temperature)]
    (record,) = records(talk.session.turns, "one")
    assert record["sampling"] == [
        {"start": start, "end": start + 3, "temperature": temperature, "top_p": 1.0, "top_k": 0}
        for start, temperature in zip(record["turns"], (0.7, 0.2, 0.7), strict=True)
    ]
    assert "temperature" not in record


def test_the_built_in_engine_s_sets_are_the_model_s_and_outlive_a_restart(tiny_moe, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_moe)
    talk, messages = Talk(AutoTokenizer.from_pretrained(tiny_moe)), []
    talk.session._engine = BuiltinEngine(model, talk.tokenizer.decode, routing_replay=False)
    talk.session.write = Journal(tmp_path / "one.turns", HEADER).append
    settings = [{"temperature": 0.7, "top_k": 3}, {}, {"temperature": 1.5, "top_p": 0.8}]

    async def converse():
        for setting in settings:
            messages.append({"role": "user", "content": "1 2"})
            messages.append((await talk.choices(messages, max_tokens=4, seed=1, **setting))[0]["message"])

    asyncio.run(converse())
    (record,) = records(talk.session.turns, "one")
    assert list(records(read_journal(tmp_path / "one.turns")[1], "one")) == [record]
    logits = model(torch.tensor([record["token_ids"]])).logits[0]
    assert ["kept_ids" in turn for turn in record["sampling"]] == [True, False, True]
    for turn, setting in zip(record["sampling"][::2], settings[::2], strict=True):
        start, end = turn["start"], turn["end"]
        log_probs = Sampling(**setting).log_probs(logits[start - 1 : end - 1])
        assert turn["kept_ids"] == [row.isfinite().nonzero()[:, 0].tolist() for row in log_probs]
        assert turn["kept_log_probs"] == record["rollout_log_probs"][start:end]
        assert record["kept_sizes"][start:end] == list(map(len, turn["kept_ids"]))


def test_sets_past_the_limit_are_left_out_whole(tiny_moe, monkeypatch):
    monkeypatch.setattr(engines, "MAX_KEPT_IDS", 7)
    engine = BuiltinEngine(AutoModelForCausalLM.from_pretrained(tiny_moe), str, routing_replay=False)

    async def run():
        return await asyncio.gather(*(engine.generate(Query([4, 5], count, Sampling(top_k=3))) for count in (2, 5)))

    short, long = asyncio.run(run())
    assert (short.kept.sets.sizes.tolist(), long.kept) == ([3, 3], None)


def test_sets_stay_in_step_through_an_abort_a_cut_and_forced_tokens():
    talk = Talk(style("chatml").tokenizer)
    generate = talk.engine.generate

    async def with_sets(query):
        answer = await generate(query)
        answer.kept = KeptSets(SamplingSets.from_lists([[token, 999] for token in answer.token_ids]), answer.log_probs)
        return answer

    talk.engine.generate = with_sets
    thought = spell(talk.tokenizer, "<think>abcdef")
    talk.engine.script.append([*thought[:2], ABORT, *thought[2:]])
    talk.ask([ASKED], "42 STOP more", top_k=2, thinking_token_budget=4, stop="STOP")
    (record,) = records(talk.session.turns, "one")
    (turn,) = record["sampling"]
    reply = list(zip(record["token_ids"], record["mask"], strict=True))[turn["start"] :]
    assert record["forced"]
    assert turn["kept_ids"] == [[token, 999] if drawn else [] for token, drawn in reply]


class Server:
    """Samples token 1 of `PROBS`, and reports log-probs as that engine does."""

    def __init__(self, engine, mode, max_top=100):
        self.protocol = SimpleNamespace(engine=engine)
        self.mode = mode
        self.max_top = max_top
        self.refusals = 0

    async def complete(self, query, layout):
        if query.top > self.max_top:
            self.refusals += 1
            raise Refused("too many")
        assert query.top <= len(PROBS)  # a real engine's process ends here
        stages = {"raw": Sampling(), "tempered": Sampling(query.sampling.temperature), "processed": query.sampling}
        values = stages[self.mode].log_probs(torch.tensor([PROBS]).log())[0].clamp(min=-9999).tolist()
        top = list(zip(values, range(query.top), strict=False))
        return Answer([1], [values[1]], "stop", top=[top] if top else [])


@pytest.mark.parametrize(
    "engine, mode, kept",
    # At temperature 0.5 the first three hold 0.59, 0.33 and 0.04. vLLM rescales them after top-k, and SGLang does not.
    [("vllm", "raw", [0, 1]), ("vllm", "processed", [0, 1]), ("sglang", "tempered", [0, 1, 2])],
)
def test_a_server_s_set_follows_its_own_rule(engine, mode, kept):
    answer = asyncio.run(HttpEngine(Server(engine, mode)).generate(Query([4], 1, Sampling(0.5, 0.95, 3))))
    assert answer.kept.sets.ids.tolist() == kept
    assert answer.kept.log_probs == pytest.approx([math.log(0.3**2 / sum(PROBS[token] ** 2 for token in kept))])
    assert answer.top == []


def test_a_server_is_asked_for_no_more_log_probs_than_it_has_tokens():
    engine = HttpEngine(Server("vllm", "raw"), vocabulary=len(PROBS))
    answer = asyncio.run(engine.generate(Query([4], 1, Sampling(top_k=80))))
    assert answer.kept.sets.sizes.tolist() == [len(PROBS)]


@pytest.mark.parametrize("max_top, size, refusals", [(40, 20, 1), (20, 20, 2), (14, None, 3)])
def test_a_server_that_cannot_tell_a_set_still_answers(max_top, size, refusals):
    server = Server("vllm", "raw", max_top)
    engine = HttpEngine(server)

    async def run():
        settings = (Sampling(top_k=50), Sampling(top_k=20), Sampling(top_k=4), Sampling(top_p=0.9))
        return [await engine.generate(Query([4], 1, sampling)) for sampling in settings]

    assert [answer.kept and len(answer.kept.sets.ids) for answer in asyncio.run(run())] == [None, size, 4, None]
    assert server.refusals == refusals
