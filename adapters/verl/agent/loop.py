"""The agent loop that runs a user's `async def agent(client, sample)` against the proxy."""

import asyncio
import math
import secrets
import time
from collections.abc import Mapping
from typing import Any, cast

import openai
from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import (
    AgentLoopBase,
    AgentLoopOutput,
    AgentLoopWorker,
    DictConfigWrap,
    register,
)

from tim_adapters.verl.agent import trace
from tim_adapters.verl.agent.engine import VerlEngine, training_sampling
from tim_adapters.verl.agent.prompts import with_inline_images
from tim_adapters.verl.settings.agent import LOOP, load_agent
from tim_plugin import TimError, Trajectory
from tim_plugin.config import AgentConfig
from tim_plugin.data.passthrough import turn_starts
from tim_plugin.hf.structure import stop_ids
from tim_plugin.log import logger
from tim_plugin.proxy import open_files, server
from tim_plugin.proxy.access import session_key
from tim_plugin.proxy.app import create_app
from tim_plugin.proxy.chat.rehearsal import load_template
from tim_plugin.proxy.errors import CONTEXT_FULL, UNSUPPORTED
from tim_plugin.proxy.limits import IMAGES_BODY_BYTES, Limits
from tim_plugin.proxy.session import Session, SessionSettings
from tim_plugin.proxy.sessions import Sessions
from tim_plugin.proxy.turns import Branch, branches
from tim_plugin.remote.protocol import usable_context


class _Host:
    """One proxy on loopback for all the episodes of an agent-loop worker."""

    def __init__(self, worker: AgentLoopWorker, config: AgentConfig) -> None:
        model = worker.model_config
        rollout = worker.rollout_config
        self.config = config
        self.agent = load_agent(config.function)
        options = worker.config.data.get("apply_chat_template_kwargs")
        stops = stop_ids(model.hf_config, model.generation_config)
        self.template, notes = load_template(worker.tokenizer, stops, options)
        self.image_options: dict[str, Any] = {}
        if hasattr(processor := getattr(worker, "processor", None), "image_processor"):
            given = OmegaConf.create(worker.config.data.get("mm_processor_kwargs") or {})
            self.image_options = cast(dict[str, Any], OmegaConf.to_container(given, resolve=True))
            self.template.take_images(processor, self.image_options)
            logger.info("The agent's images: %s", self.template.image_support)
        logger.info(
            "; ".join(
                [f"The agent's tools: {self.template.tool_support}", *(f"chat template: {note}" for note in notes)]
            )
        )
        model_context = getattr(model.hf_config.get_text_config(), "max_position_embeddings", None)
        engine_context = usable_context(rollout.name, rollout.max_model_len or model_context)
        bounds = (rollout.prompt_length + rollout.response_length, engine_context)
        self.settings = SessionSettings(
            min(filter(None, bounds)), rollout.response_length, training_sampling(rollout), config.keep_reasoning
        )
        self.sessions = Sessions(None, Limits(IMAGES_BODY_BYTES) if self.template.vision else Limits())
        self._key = secrets.token_hex(32)
        open_files.raise_limit()  # each episode has a connection, with both ends in this process
        self._listener = server.listen("127.0.0.1", 0)
        self._server = server.WebServer(create_app(self.sessions, model.path, self._key))
        self._serving: asyncio.Task[None] | None = None

    def client(self, name: str) -> openai.AsyncOpenAI:
        self._serving = self._serving or asyncio.create_task(self._server.serve([self._listener]))
        return openai.AsyncOpenAI(
            base_url=f"{server.url_of(self._listener)}/sessions/{name}/v1",
            api_key=session_key(self._key, name),
            timeout=None,  # a request waits out a training step
            # Plain HTTP on loopback needs no certificates, whose loading takes 20 ms, and no HTTP_PROXY.
            http_client=openai.DefaultAsyncHttpxClient(verify=False, trust_env=False),
        )


def install(worker: AgentLoopWorker, config: AgentConfig) -> None:
    OpenAIAgentLoop.host = _Host(worker, config)
    register(LOOP)(OpenAIAgentLoop)


class OpenAIAgentLoop(AgentLoopBase):
    host: _Host

    def __init__(self, trainer_config: DictConfigWrap, server_manager: object, **_: object) -> None:
        # The base class builds a tokenizer wrapper from a table of model families, which is of no use here.
        self.config = trainer_config.config
        self.server_manager = server_manager
        self.rollout_config = self.config.actor_rollout_ref.rollout

    async def run(self, sampling_params: dict[str, object], **row: object) -> AgentLoopOutput | list[AgentLoopOutput]:
        host = self.host
        started = time.perf_counter()
        engine = VerlEngine(self.server_manager, sampling_params, self.rollout_config, host.image_options)
        session = Session(host.template, engine, host.settings)
        try:
            reward, details = await self._episode(session, row)
            # If every token was forced, the reward still counts in its group.
            trained = branches(session.turns) or [Branch(turn, []) for turn in session.turns[-1:]]
            trajectories = [branch.trajectory() for branch in trained]
            self._check(trajectories)
        except Exception as error:
            if host.config.on_error == "skip" and not isinstance(error, TimError):
                raise
            logger.exception("The agent failed")
            if isinstance(error, TimError):
                hint = ""
            else:
                hint = " ++tim.agent.on_error=skip leaves such prompts out instead."
            trace.fail(f"the agent {host.config.function} failed. {type(error).__name__}: {error}{hint}")
            # Something has to reach the trainer, to carry that.
            trajectories = [Trajectory([0, 0], [0, 1], [0.0, -1.0])]
            reward = 0.0
            details = {}
            trained = []
        versions = engine.versions or [0]
        # The older trainer fails on an episode that lacks a key, as one that overflows does.
        details = details if self.config.trainer.use_v1 else {}
        extra = {"min_global_steps": min(versions), "max_global_steps": max(versions), "reward_extra_info": details}
        outputs = [self._output(trajectory, extra, time.perf_counter() - started) for trajectory in trajectories]
        for output, branch in zip(outputs, trained, strict=False):
            if branch.leaf.images:
                output.multi_modal_data = {"images": await engine.images(branch.leaf.images)}
                output.mm_processor_kwargs = host.image_options
        outputs[-1].reward_score = reward  # veRL gives it to the others
        return outputs[0] if len(outputs) == 1 else outputs

    async def _episode(self, session: Session, row: dict[str, Any]) -> tuple[float | None, dict[str, object]]:
        host = self.host
        name = secrets.token_hex(16)
        messages = [dict(message) for message in row["raw_prompt"]]
        if host.template.vision:
            messages = await asyncio.to_thread(with_inline_images, messages)
        sample = row | {"messages": messages}
        with host.sessions.held(name, session):
            async with host.client(name) as client:
                try:
                    return _reward(await host.agent(client, sample))
                except Exception as error:
                    # Frameworks wrap the client's errors in their own, so the session is asked.
                    refusal = session.last_refusal
                    if refusal and refusal.code == CONTEXT_FULL and session.turns:
                        return host.config.overflow_reward, {}
                    if refusal and refusal.code == UNSUPPORTED:
                        raise TimError(str(refusal)) from error
                    raise

    def _check(self, trajectories: list[Trajectory]) -> None:
        if not trajectories:
            raise TimError("It returned without a completion from its `client`, so there is nothing to train on.")
        if len(trajectories) > 1 and not self.config.trainer.use_v1:
            raise TimError(
                f"Its history forked into {len(trajectories)} sequences, and veRL's older trainer takes one. Set "
                "trainer.use_v1=true, or ++tim.agent.keep_reasoning=true if dropped reasoning is the only cause."
            )

    def _output(self, trajectory: Trajectory, extra: Mapping[str, object], seconds: float) -> AgentLoopOutput:
        ids = list(trajectory.token_ids)
        mask = list(trajectory.mask)
        # A later fork has a long context. What exceeds prompt_length counts as response, with mask 0.
        split = min(mask.index(1) if any(mask) else len(mask) - 1, self.rollout_config.prompt_length)
        return AgentLoopOutput(
            prompt_ids=ids[:split],
            response_ids=ids[split:],
            response_mask=mask[split:],
            response_logprobs=list(trajectory.rollout_log_probs[split:]),
            num_turns=2 * len(turn_starts(mask)),
            metrics={"generate_sequences": seconds},
            extra_fields=dict(extra),
        )


def _reward(result: Any) -> tuple[float | None, dict[str, object]]:
    """Accepts what veRL's reward functions return: a number, or a mapping with a `score`. None leaves it to those."""
    if result is None:
        return None, {}
    score = result.get("score") if isinstance(result, Mapping) else result
    if not hasattr(score, "__float__") or not math.isfinite(score):  # type: ignore[arg-type]
        raise TimError(f"It returned {result!r:.200}; expected a finite reward, a dict with one as 'score', or None.")
    return float(score), dict(result) if isinstance(result, Mapping) else {}  # type: ignore[arg-type]
