import json

import numpy as np
import pytest
from verl.experimental.agent_loop import AgentLoopOutput

from tim_adapters.verl.agent.trace import Wanted, _attach, _Rollout, read_trace
from tim_adapters.verl.fields import TRACE_FIELD
from tim_plugin.data.calls import EngineCall
from tim_plugin.data.routes import RouteLayout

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
    assert json.loads(attached(calls, Wanted()).extra_fields[TRACE_FIELD])[0] is None
