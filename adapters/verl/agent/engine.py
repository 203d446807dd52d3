"""veRL's rollout servers as the proxy's engine, for one episode."""

import asyncio
import contextvars
from collections.abc import Mapping, Sequence
from uuid import uuid4

from verl.workers.config import RolloutConfig
from verl.workers.rollout.llm_server import LLMServerClient

from tim_adapters.verl.engines.known import engine_named
from tim_plugin.data.images import Image, ImageFile, open_image
from tim_plugin.engine.sampler import Sampling
from tim_plugin.proxy.errors import unsupported
from tim_plugin.remote.protocol import Answer, Query


def training_sampling(rollout: RolloutConfig) -> Sampling:
    return Sampling(rollout.temperature, rollout.top_p, max(rollout.top_k, 0))


class VerlEngine:
    """`params` are veRL's for this episode, which differ from the training run's in validation.

    `image_options` are the processor's. Routes are left out here, since `trace` attaches them for every agent loop.
    """

    def __init__(
        self,
        client: LLMServerClient,
        params: dict[str, object],
        rollout: RolloutConfig,
        image_options: Mapping[str, object] | None = None,
    ) -> None:
        self._client = client
        self._params = params
        self._rollout = rollout
        self._image_options = dict(image_options or {})
        self._decoded: dict[str, Image] = {}
        self._request_id = uuid4().hex  # keeps the episode on the server that has its prefix cached
        # Calls come from the HTTP server's tasks, and have to be traced as this episode's.
        self._context = contextvars.copy_context()
        self.versions: list[int] = []

    async def images(self, files: Sequence[ImageFile]) -> list[Image]:
        """Returns them as veRL takes them. Each is decoded once."""
        for image in files:
            if image.digest not in self._decoded:
                self._decoded[image.digest] = await asyncio.to_thread(open_image, image.file)
        return [self._decoded[image.digest] for image in files]

    async def generate(self, query: Query) -> Answer:
        for name, value in vars(training_sampling(self._rollout)).items():
            if getattr(query.sampling, name) != value:
                fix = f"Leave it out of the request, or set actor_rollout_ref.rollout.{name}"
                raise unsupported(name, f"The run samples and scores with {value}. {fix}")
        if query.seed is not None:
            raise unsupported("seed", "It would make the rollouts of a group identical. Leave it out of the request")
        params = self._params | {"max_tokens": query.max_new_tokens, "logprobs": True}
        params |= engine_named(self._rollout.name).stop_params(query)
        request: dict[str, object] = {"prompt_ids": query.prompt_ids, "sampling_params": params}
        if query.images:
            request |= {"image_data": await self.images(query.images), "mm_processor_kwargs": self._image_options}
        call = self._client.generate(request_id=self._request_id, **request)
        output = await self._context.run(asyncio.create_task, call)
        ids = list(output.token_ids)
        extra = output.extra_fields
        if ids:
            self.versions += [extra[key] for key in ("min_global_steps", "max_global_steps") if extra[key] is not None]
        if output.stop_reason in ("abort", "aborted"):
            return Answer(ids, output.log_probs or [], "abort")
        return Answer(ids, output.log_probs or [], "length" if len(ids) >= query.max_new_tokens else "stop")
