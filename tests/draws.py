"""What an engine might record of each draw, and what a trainer should make of it, in float64.

A row's sets are a list of ids for each token, and its top log-probs a dict from id to log-prob for each.
"""

import math
import random

import torch

from tests import reference
from tim_adapters.verl.fields import SETS_FIELD, TOP_FIELD
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.set_codec import encode_sets, encode_top
from tim_plugin.data.top_log_probs import TopLogProbs


def invented(rows, masks, vocabulary):
    """Sets of up to six tokens, of which one to three are the top ones, and leave out enough to keep rho steady."""
    rng, sets, top = random.Random(0), [], []
    for ids, mask in zip(rows, masks, strict=True):
        pairs = zip(ids.tolist(), mask, strict=True)
        sets.append([sorted({token, *rng.sample(range(vocabulary), 5)}) if sampled else [] for token, sampled in pairs])
        top.append([{each: -1.5 - rng.random() for each in kept[: rng.randint(1, 3)]} for kept in sets[-1]])
    return sets, top


def as_fields(sets, top):
    """Of a training batch."""

    def packed(row):
        values = torch.tensor([value for position in row for value in position.values()], dtype=torch.float32)
        return TopLogProbs(SamplingSets.from_lists(row), values)

    fields = {
        SETS_FIELD: [encode_sets(SamplingSets.from_lists(row)) for row in sets],
        TOP_FIELD: [encode_top(packed(row)) for row in top],
    }
    return {name: texts for name, texts in fields.items() if texts}


def score(logits, token, kept, top, rule=None):
    """One position's log-prob over the set `kept`, or the vocabulary if that is empty, and its Σ c_v log p_v."""
    log_probs = logits.double() - logits.double()[kept or slice(None)].logsumexp(0)
    c, _ = reference.centering(log_probs[[*top]].exp().tolist(), [*map(math.exp, top.values())], rule)
    return log_probs[token], log_probs.new_tensor(c) @ log_probs[[*top]]
