import pytest

from tests.proxy.scripted import spell
from tests.proxy.styles import style
from tim_plugin import TimError, Trajectory
from tim_plugin.data.calls import EngineCall
from tim_plugin.data.passthrough import Audit, audit, reencoding_differs

CALL = EngineCall([1, 2], [3, 4, 5], 7)


@pytest.mark.parametrize(
    ("ids", "mask", "calls", "versions"),
    [
        ([1, 2, 3, 4, 5], [0, 0, 1, 1, 1], [CALL], [(2, 5, 7)]),
        ([1, 2, 3], [0, 0, 1], [CALL], [(2, 3, 7)]),  # truncated
        ([1, 2, 3, 4, 5, 9], [0, 0, 1, 1, 1, 0], [CALL], [(2, 5, 7)]),  # a separator added
        (  # aborted before its first token, then resumed twice
            [1, 2, 3, 4, 5, 6],
            [0, 0, 1, 1, 1, 1],
            [EngineCall([1, 2], [], 6), CALL, EngineCall([1, 2, 3, 4, 5], [6], 8)],
            [(2, 5, 7), (5, 6, 8)],
        ),
        (  # the stop token replaced, as the engine then saw it
            [1, 2, 3, 4, 9, 6],
            [0, 0, 1, 1, 0, 1],
            [CALL, EngineCall([1, 2, 3, 4, 9], [6], 7)],
            [(2, 4, 7), (5, 6, 7)],
        ),
    ],
)
def test_what_the_engine_saw_passes(ids, mask, calls, versions):
    assert audit(ids, mask, calls) == Audit(None, versions)


@pytest.mark.parametrize(
    ("ids", "mask", "problem"),
    [
        ([1, 2, 34, 5], [0, 0, 1, 1], "turn 1: at index 2 the trainer has id 34, where the engine had id 3"),
        ([1, 9, 3, 4, 5], [0, 0, 1, 1, 1], "turn 1: at index 1 the trainer has id 9, where the engine had id 2"),
        (
            [1, 2, 3, 4, 5, 0],
            [0, 0, 1, 1, 1, 1],
            "turn 1: at index 5 the trainer has id 0, where the engine had stopped",
        ),
        ([1, 2, 3, 4, 5], [0, 1, 1, 1, 1], "turn 1: token 1 is trained on, but the engine was given it"),
        ([1, 2, 3, 4, 5, 9, 6], [0, 0, 1, 1, 1, 0, 1], "turn 2: at index 5"),
    ],
)
def test_a_difference_is_located(ids, mask, problem):
    assert audit(ids, mask, [CALL]).problem.startswith(problem)


def test_a_trajectory_out_of_step_is_refused():
    with pytest.raises(TimError, match="rollout_log_probs has 4 entries for 5 token ids"):
        Trajectory([1, 2, 3, 4, 5], [0, 1, 1, 1, 1], [0.0] * 4)


def test_reencoding_differs_only_for_tokens_that_the_tokenizer_would_not_choose():
    tokenizer = style("llama").tokenizer
    assert reencoding_differs(tokenizer, spell(tokenizer, "the answer"))
    assert not reencoding_differs(tokenizer, tokenizer.encode("the answer<|eot_id|>"))
