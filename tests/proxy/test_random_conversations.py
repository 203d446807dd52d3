import asyncio

import pytest

from tests.proxy.conversations import Conversation
from tests.proxy.styles import OFFLINE, style
from tim_plugin.proxy.chat.template import Template

EACH = 200


@pytest.mark.parametrize("name", [*OFFLINE, pytest.param("granite", marks=pytest.mark.slow)])
def test_nothing_gets_out_of_step(name):
    template, wrong, forked = Template(style(name).tokenizer), 0, 0
    for seed in range(EACH):
        conversation = Conversation(style(name), template, f"{name}/{seed}")
        asyncio.run(conversation.run())
        wrong += conversation.baseline_is_wrong
        forked += len(conversation.talk.session.trajectories()) > 1
    print(f"{name}: re-encoding gets {wrong} of {EACH} conversations wrong; {forked} forked")
    assert wrong > EACH / 2 and forked
