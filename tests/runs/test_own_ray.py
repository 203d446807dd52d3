"""A program that starts Ray by itself."""

import sys

import pytest

from tests.launcher import environment, launch

pytestmark = pytest.mark.slow


def test_actors_get_the_plugin_s_variables_and_keep_their_own(tmp_path):
    printed = launch([sys.executable, "-m", "tests.runs.own_ray"], tmp_path, environment(tmp_path))
    assert 'found: [["on", null], ["on", "option"], ["off", "class"]]' in printed
