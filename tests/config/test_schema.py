import math

import pytest

from tim_plugin import TimConfig, TimError
from tim_plugin.config import parse_config


def test_defaults_are_filled_in_and_survive_a_round_trip():
    config = TimConfig.model_validate({"corrections": {"tis": {"upper": "3"}, "opsm": True, "m2po": None}})
    assert config.corrections == {
        "tis": {"level": "token", "action": "clip", "lower": None, "upper": 3.0},
        "opsm": {"delta": 0.1, "behavior": "rollout"},
    }
    assert TimConfig.model_validate(config.model_dump()) == config


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"bypas": True}, "unknown key 'bypas'. Did you mean 'bypass'"),
        ({"tis": {}}, "Did you mean corrections.tis"),
        ({"capture": {"folder": "x"}}, "tim.capture: unknown key 'folder'.*Known: dir, every, sequences"),
        ({"capture": {"every": 0}}, "tim.capture.every is 0"),
        ({"denominator": "some"}, "tim.denominator is 'some'.*'all' or 'kept'"),
        ({"corrections": ["tis"]}, "tim.corrections is .*dictionary"),
        ({"corrections": {"tiss": {}}}, "tim.corrections.tiss is not registered. Did you mean 'tis'"),
        ({"corrections": {"tis": {"uper": 2}}}, "tim.corrections.tis.uper is not an option.*Did you mean 'upper'"),
        ({"corrections": {"tis": {"lower": 3, "upper": 2}}}, r"lower \(3.0\) is above upper"),
        ({"corrections": {"tis": {"upper": True}}}, "should be a number"),
        ({"corrections": {"tis": {"upper": 0}}}, "greater than 0"),
        ({"corrections": {"tis": {"level": "row"}}}, "'token', 'sequence' or 'geometric'"),
        ({"corrections": {"sequence_rejection": {}}}, r"no default.*\+\+tim.corrections.sequence_rejection.threshold="),
        ({"corrections": {"sequence_rejection": {"threshold": math.nan}}}, "threshold is nan.*finite"),
        ({"corrections": {"sequence_rejection": {"threshold": -1}}}, "threshold is -1"),
        ({"corrections": {"m2po": {"threshold": math.inf}}}, "finite"),
        ({"corrections": {"opsm": {"delta": -0.1}}}, "delta is -0.1"),
        ({"losses": {"nope": {}}}, "tim.losses.nope is not registered"),
        ({"bypass": True, "corrections": {"tis": {}}}, "bypass skips the recompute, so tis"),
        ({"bypass": True, "corrections": {"m2po": {}}}, "so m2po"),
        ({"bypass": True, "corrections": {"sequence_rejection": {"threshold": 1}}}, "so sequence_rejection"),
        ({"plugins": ["no/such/file.py"]}, "'no/such/file.py' failed to load.*FileNotFoundError"),
        ({"plugins": "no_such_module"}, "'no_such_module' failed to load.*ModuleNotFoundError"),
    ],
)
def test_errors_name_the_key(block, message):
    with pytest.raises(TimError, match=message):
        parse_config(block)
    with pytest.raises(ValueError):
        TimConfig.model_validate(block)
