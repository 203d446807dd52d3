"""Lets mbridge's last release build a model on Megatron-Core 0.18. veRL takes a later commit, which does."""

import types


def install(util):
    util.ModelType = types.SimpleNamespace(**{"encoder_and_decoder": None} | dict(util.ModelType.__members__))
