"""Two families that only the newest transformers has."""

from tests.align.models import tiny
from tests.align.test_token_scores import KEPT, assert_scores_are_the_model_s
from tests.engine.test_padded import assert_decodes_as_it_scores

assert_scores_are_the_model_s(tiny("inkling_text", unpadded_vocab_size=KEPT))
assert_decodes_as_it_scores(tiny("ergo"))
