"""OpenAI's Codex CLI finishes a task with its defaults, and the record holds exactly what the engine sampled.

By default Codex also calls its maker's servers, so this runs only where there is no network but loopback:

    unshare --map-root-user --net sh -c 'ip link set lo up && pytest -m sweep tests/proxy/test_codex.py'
"""

import socket
import subprocess

import httpx
import pytest

from tests.fixtures.proxy.templates import stand_in
from tests.launcher import installed
from tests.proxy.scripted import Engine, assert_trained_as_sampled, proxy
from tests.proxy.styles import style

pytestmark = pytest.mark.sweep
ANSWER = "The note says: owls."


def script(command):
    return ("exec", {"input": f"text((await tools.exec_command({{cmd: '{command}'}})).output);"})


def shell(command):
    return ("exec_command", {"cmd": command})


# What Codex offers depends on the name of its model. Each call is followed by a part of its result.
TASKS = {
    # A custom tool in a namespace in an additional_tools item, among several developer messages.
    None: [
        (script("ls"), "note.txt"),
        (("sleep", {"duration_ms": 1}), "Sleep completed"),
        (script("cat note.txt"), "owls"),
    ],
    # Functions, namespaces and a hosted web search.
    "policy": [(shell("ls"), "note.txt"), (("get_goal", {}), '"goal":null'), (shell("cat note.txt"), "owls")],
    # A search for deferred tools, which Codex runs itself.
    "gpt-5.5": [
        (("tool_search", {"query": "close agent"}), "close_agent"),
        (("close_agent", {"target": "nobody"}), "invalid agent id nobody"),
        (shell("cat note.txt"), "owls"),
    ],
}


@pytest.mark.parametrize("model", TASKS)
def test_codex_finishes_a_task_as_one_trajectory_of_the_engine_s_tokens(model, tmp_path):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Codex would reach the network. This file's docstring says how to run it")
    (codex,) = installed("codex").glob("codex_cli_bin/**/codex")
    tokenizer, _ = stand_in((installed("trl") / "trl" / "chat_templates" / "qwen3_5_think.jinja").read_text())
    tokenizer.eos_token = "<|im_end|>"
    engine = Engine()
    for (name, arguments), _ in TASKS[model]:
        engine.say(tokenizer, f"hm\n</think>\n\n{style('tags').call(arguments, name)}")
    engine.say(tokenizer, f"hm\n</think>\n\n{ANSWER}")
    home, work = tmp_path / "home", tmp_path / "work"
    home.mkdir(), work.mkdir()
    (work / "note.txt").write_text("owls\n")

    with proxy(tokenizer, engine, context_length=1 << 18) as url:
        provider = f'model_providers.tim={{name="tim", base_url="{url}/sessions/one/v1"}}'
        command = [codex, "exec", "--skip-git-repo-check", "-c", "model_provider=tim", "-c", provider]
        command += [*(["-m", model] if model else []), "What does the note say?"]
        ended = subprocess.run(
            command, cwd=work, env={"HOME": str(home)}, input="", capture_output=True, text=True, timeout=120
        )
        assert (ended.returncode, ended.stdout.strip()) == (0, ANSWER), ended.stderr[-4000:]
        records = httpx.get(f"{url}/sessions/one/trajectories").json()

    for (_, result), query in zip(TASKS[model], engine.queries[1:], strict=True):
        seen = tokenizer.decode(query.prompt_ids).rpartition("<tool_response>")[2]
        assert result in seen
        assert "unsupported" not in seen
    assert [len(record["turns"]) for record in records] == [4]
    assert_trained_as_sampled(records, engine)
