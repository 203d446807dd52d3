"""Every causal language model family in transformers is exact or is refused, as the table in the docs says."""

import pytest

from tests.exact.families import FAMILIES, documented, result_of


def test_the_table_lists_every_family():
    assert sorted(documented()) == FAMILIES


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family):
    assert result_of(family) == documented()[family]
