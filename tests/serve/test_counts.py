"""A decode step on meta tensors, at the real models' widths. It could not run there if it waited for the device."""

from dataclasses import replace

import pytest

from tests.fixtures.decode_counts import MODELS, exact, stock


@pytest.mark.parametrize("name", MODELS)
def test_a_decode_step_has_static_launches_and_moves_little_more_than_stock(name):
    shape = replace(MODELS[name], layers=8)
    small, large = exact(shape, 8, 1024), exact(shape, 256, 256)
    assert small.launches == large.launches
    assert 1 < large.moved / stock(shape, 256, 256).moved < 1.15
