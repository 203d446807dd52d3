"""A diagnosis that was asked for, in which one rank fails before the pass's first gather."""

import re

import pytest

from tests.training import train


@pytest.mark.slow
def test_a_job_that_cannot_be_restored_ends_at_once_with_the_reason(tmp_path, tiny_moe):
    options = {"watchers": ["call_faults"], "env": {"CALL_FAULTS": "live.inputs:oom"}, "fails": True}
    run = train(tmp_path, tiny_moe, "+tim=monitor", "trainer.n_gpus_per_node=2", **options)
    assert re.search(
        r"BrokenJobError: Step 1: the live diagnosis has left the job unable to go on, since training rank 1 failed "
        r"with OutOfMemoryError: .*, and rank 0 waits for it in a collective",
        run.log,
    )
