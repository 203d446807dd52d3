import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from verl.experimental.agent_loop import AgentLoopOutput

from tim_adapters.verl.agent import trace
from tim_adapters.verl.agent.trace import Wanted, _attach, _Rollout
from tim_adapters.verl.fields import SETS_FIELD, TRACE_FIELD
from tim_adapters.verl.sampled import read_trace
from tim_plugin.data.calls import EngineCall
from tim_plugin.data.routes import RouteLayout
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.set_codec import decode_sets

WANTED = Wanted(RouteLayout(moe_layers=(1,), layers=2, experts=4, top_k=2))
IDS = [1, 2, 3, 4]


def attached(calls, wanted=WANTED, **changes):
    fields = {"prompt_ids": IDS[:2], "response_ids": IDS[2:], "response_mask": [1, 1], "metrics": {}}
    output = AgentLoopOutput(**fields | changes)
    _attach(output, _Rollout("my_loop", calls), wanted)
    return output


def verdict(output, ids=IDS):
    return read_trace(output.extra_fields[TRACE_FIELD], ids)


@pytest.mark.parametrize("calls", [[], [EngineCall(IDS[:2], IDS[2:], 0)]])
def test_a_loop_with_no_routes_is_named_and_can_still_be_batched(calls):
    output = attached(calls)
    assert "the agent loop 'my_loop' returned no routes" in verdict(output).fault
    assert output.as_dict()["routed_experts"].shape == (4, 1, 2)


def test_the_engines_routes_replace_the_loops_and_lose_their_dense_layers():
    call = EngineCall(IDS[:2], IDS[2:], 0)
    call.keep_routes(np.array([[[0, 0], [3, 1]]] * 3, dtype=np.uint8), [])
    output = attached([call], routed_experts=np.ones((4, 2, 2)))
    assert verdict(output).fault is None
    assert output.routed_experts.tolist() == [[[3, 1]]] * 3 + [[[-1, -1]]]


def test_log_probs_out_of_step_and_ids_changed_on_the_way_are_caught():
    calls = [EngineCall(IDS[:2], IDS[2:], 0)]
    assert "2 ids and 1 in response_logprobs" in verdict(attached(calls, Wanted(), response_logprobs=[-1.0])).problem
    assert "changed between the agent loop and the trainer" in verdict(attached(calls, Wanted()), [1, 2, 3, 5]).problem
    assert verdict(attached(calls, Wanted())).problem is None


AUTO = WANTED._replace(
    sets=True,
    checks_tokens=True,
    optional=frozenset({"routing_replay", "sampling_replay"}),
    is_lenient=True,
    fills_log_probs=True,
)


def recorded(ids=IDS):
    call = EngineCall(ids[:2], ids[2:], 0, SamplingSets.from_lists([[3, 5], [4]]))
    call.keep_routes(np.array([[[0, 0], [3, 1]]] * 3), [])
    return call


def test_under_auto_a_row_without_routes_routes_by_itself_and_says_why():
    call = EngineCall(IDS[:2], IDS[2:], 0, recorded().sets)
    output = attached([call], AUTO, response_logprobs=[-1.0, -1.0])
    assert verdict(output).fault is None
    assert "returned no routes" in verdict(output).fallback
    assert (output.routed_experts == -1).all()


def test_under_auto_a_row_that_fails_the_token_check_gets_none_of_the_engine_s_records():
    sound, altered = (attached([recorded(ids)], AUTO, response_logprobs=[-1.0, -1.0]) for ids in (IDS, [1, 2, 3, 9]))
    assert (verdict(sound).problem, verdict(sound).fallback) == (None, None)
    assert decode_sets(sound.extra_fields[SETS_FIELD]) != SamplingSets.whole(4)
    assert "the trainer has id 4, where the engine had id 9" in verdict(altered).problem
    assert decode_sets(altered.extra_fields[SETS_FIELD]) == SamplingSets.whole(4)
    assert (altered.routed_experts == -1).all()


@pytest.mark.parametrize("log_probs", [None, [-1.0]])
def test_missing_log_probs_are_filled_in_so_that_verl_can_batch_the_row(log_probs):
    output = attached([recorded()], AUTO, response_logprobs=log_probs)
    assert np.isnan(output.response_logprobs).tolist() == [True, True]
    assert not verdict(output).has_log_probs


@pytest.mark.parametrize(("wanted", "outcome"), [(AUTO, "fallback"), (WANTED, "fault")])
def test_an_error_of_the_trace_s_own_travels_with_the_row(wanted, outcome, monkeypatch):
    async def postprocess(output, validate):
        return SimpleNamespace(extra_fields=output.extra_fields)

    async def rollout():
        trace._rollout.set(_Rollout("my_loop", [recorded()]))
        output = AgentLoopOutput(
            prompt_ids=IDS[:2], response_ids=IDS[2:], response_mask=[1, 1], response_logprobs=[-1, -1], metrics={}
        )
        tracer = trace._Tracer(None, wanted._replace(checks_tokens=False))
        return await trace._Tracer._postprocess.replacement(tracer, postprocess, output, False)

    monkeypatch.setattr(trace, "audit", Mock(side_effect=MemoryError))
    found = verdict(asyncio.run(rollout()))
    assert "following the engine's calls failed: MemoryError" in getattr(found, outcome)
    assert not found.is_checked
