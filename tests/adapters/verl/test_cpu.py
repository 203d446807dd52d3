"""What the CPU platform refuses before Ray starts."""

import pytest

from tests.adapters.verl.configs import composed
from tim_adapters.verl.launch import launch
from tim_plugin import TimError


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+tim_platform=cpu +tim=moe model_engine=megatron", "FSDP2, and model_engine=megatron needs GPUs"),
        ("+tim_platform=cpu model_engine=veomni", "FSDP2, and model_engine=veomni needs GPUs"),
        ("+tim=tis", r"the CPU platform has no FSDP1. Add \+tim_platform=cpu"),
        ("+tim_platform=cpu trainer.nnodes=2", "runs on one machine"),
    ],
)
def test_a_launch_that_cannot_run_is_refused_with_its_fix(overrides, message):
    with pytest.raises(TimError, match=message):
        launch(composed(*overrides.split()), on_cpu=True)
