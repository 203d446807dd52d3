"""Checks `tim.agent` before any worker starts, and makes its loop veRL's default."""

import inspect
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig

from tim_plugin import TimError
from tim_plugin.config import AgentConfig
from tim_plugin.config.plugins import load_function
from tim_plugin.proxy import require_packages

LOOP = "tim_agent"


def load_agent(reference: str | None) -> Callable[..., Any]:
    function = load_function(reference, "tim.agent.function", ("client", "sample"))
    if not inspect.iscoroutinefunction(function):
        raise TimError(f"tim.agent.function: {reference} is not an `async def` function")
    return function


def derive(config: DictConfig, agent: AgentConfig) -> None:
    require_packages("tim.agent", "openai")
    load_agent(agent.function)
    loops = config.actor_rollout_ref.rollout.agent
    if loops.default_agent_loop not in ("single_turn_agent", LOOP):
        raise TimError(
            f"tim.agent and rollout.agent.default_agent_loop={loops.default_agent_loop} both choose the agent loop. "
            "Remove that override; a dataset's agent_name column can still choose another loop for some rows"
        )
    loops.default_agent_loop = LOOP
