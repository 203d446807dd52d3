"""What vLLM's and SGLang's HTTP servers are sent and answer, by token id. No I/O happens here."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from tim_plugin.data.image_check import one_placeholder_each
from tim_plugin.data.images import ImageFile
from tim_plugin.data.route_codec import decode_routes, decode_sglang_routes
from tim_plugin.data.routes import RouteLayout, validate_routes
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.engine.sampler import Sampling
from tim_plugin.errors import TimError


def usable_context(engine: str, length: int | None) -> int | None:
    """SGLang refuses a prompt within six tokens of its context length."""
    return length - 6 if length and engine == "sglang" else length


@dataclass(frozen=True)
class Query:
    """One completion. The routes of the tokens before `routes_from` are already known.

    `prompt_ids` hold the placeholders of the `images` in full, as runs of `image_id`.
    """

    prompt_ids: list[int]
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_ids: Collection[int] = ()
    routes_from: int = 0
    top: int = 0
    images: Sequence[ImageFile] = ()
    image_id: int = -1


class KeptSets(NamedTuple):
    """Holds, for each token, the set that top-k and top-p left to draw it from, and its log-prob over that set."""

    sets: SamplingSets
    log_probs: list[float]

    @classmethod
    def forced(cls, count: int) -> "KeptSets":
        """This is for tokens that were not drawn."""
        return cls(SamplingSets.whole(count), [0.0] * count)

    def joined(self, later: "KeptSets") -> "KeptSets":
        return KeptSets(SamplingSets.cat([self.sets, later.sets]), self.log_probs + later.log_probs)

    def head(self, count: int) -> "KeptSets":
        return KeptSets(self.sets[:count], self.log_probs[:count])


@dataclass
class Answer:
    """`routes` run from the query's `routes_from` to the last token but one.

    `top` holds the likeliest (log-prob, id) pairs at each sampled token, best first.
    """

    token_ids: list[int]
    log_probs: list[float]
    finish: Literal["stop", "length", "abort"]
    weight_version: int | None = None
    routes: Tensor | None = None
    top: list[list[tuple[float, int]]] = field(default_factory=list)
    kept: KeptSets | None = None

    def __post_init__(self) -> None:
        if len(self.token_ids) != len(self.log_probs):
            raise TimError(f"the engine returned {len(self.token_ids)} token ids with {len(self.log_probs)} log-probs")


def base_url(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise TimError(f"the server's address is {url!r}; expected one like http://localhost:8000")
    return url.rstrip("/").removesuffix("/v1")


class Protocol:
    """The dialect of the server at `url`, told from its answer to /v1/models."""

    def __init__(self, url: str, listing: Any) -> None:
        try:
            card = listing["data"][0]
            self.model = card["id"]
            self.engine = card["owned_by"]
        except (LookupError, TypeError) as error:
            raise TimError(f"{url}/v1/models lists no model; expected a vLLM or SGLang server") from error
        if self.engine not in ("vllm", "sglang"):
            raise TimError(f"{url} says that it is {self.engine!r}; expected vllm or sglang")
        self.context_length = usable_context(self.engine, card.get("max_model_len"))
        self.path = "/v1/completions" if self.engine == "vllm" else "/generate"

    def body(self, query: Query, layout: RouteLayout | None) -> dict[str, object]:
        # All spelled out, since servers fill in what is missing from the model's generation_config.
        sampling: dict[str, object] = {
            "temperature": query.sampling.temperature,
            "top_p": query.sampling.top_p,
            "top_k": query.sampling.top_k if query.sampling.top_k > 0 else -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "stop": list(query.stop),
            "stop_token_ids": sorted(query.stop_ids),
        }
        if self.engine == "vllm":
            return sampling | {
                "model": self.model,
                "prompt": query.prompt_ids,
                "max_tokens": query.max_new_tokens,
                "seed": query.seed,
                "logprobs": query.top,
                "return_token_ids": True,
                "return_tokens_as_token_ids": True,
            }
        return {
            "input_ids": query.prompt_ids,
            "sampling_params": sampling | {"max_new_tokens": query.max_new_tokens},
            "return_logprob": True,
            "top_logprobs_num": query.top,
            "return_routed_experts": layout is not None,
            "routed_experts_start_len": query.routes_from if layout else 0,
            **(_sglang_images(query) if query.images else {}),
        }

    def read(self, reply: Any, query: Query, layout: RouteLayout | None) -> Answer:
        """The answer has routes if there is a `layout` and the server returned them."""
        try:
            answer = (_read_vllm if self.engine == "vllm" else _read_sglang)(reply, query, layout)
            if not all(type(token) is int and 0 <= token < 2**31 for token in answer.token_ids):
                raise ValueError("a token id is invalid")
            answer.log_probs = [math.nan if value is None else float(value) for value in answer.log_probs]
        except TimError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise TimError(f"{self.engine}'s reply lacks token ids or log-probs ({error!r}): upgrade it") from error
        if answer.routes is not None and layout:
            mask = [0] * (len(query.prompt_ids) - query.routes_from) + [1] * len(answer.token_ids)
            answer.routes = validate_routes(answer.routes, layout, mask, f"{self.engine}'s reply")[:-1]
        return answer


def _sglang_images(query: Query) -> dict[str, object]:
    return {
        "input_ids": one_placeholder_each(query.prompt_ids, query.image_id, len(query.images)),
        "image_data": [image.data_url() for image in query.images],
    }


def _read_vllm(reply: Any, query: Query, layout: RouteLayout | None) -> Answer:
    choice = reply["choices"][0]
    prompt = query.prompt_ids
    if (echo := choice.get("prompt_token_ids") or prompt) != prompt:
        pairs = enumerate(zip(echo, prompt, strict=False))
        index = next((index for index, (got, sent) in pairs if got != sent), min(len(echo), len(prompt)))
        raise TimError(f"vllm ran on prompt ids that differ from those sent, first at index {index}")
    finish = _finish(choice.get("finish_reason"))
    if finish == "abort" and not choice.get("token_ids"):
        return Answer([], [], finish)
    answer = Answer(list(choice["token_ids"]), choice["logprobs"]["token_logprobs"], finish)
    if query.top:
        answer.top = [
            sorted(((value, int(key.removeprefix("token_id:"))) for key, value in step.items()), reverse=True)
            for step in choice["logprobs"]["top_logprobs"]
        ]
    if layout and choice.get("routed_experts"):
        answer.routes = decode_routes(choice["routed_experts"])[query.routes_from :]
    return answer


def _read_sglang(reply: Any, query: Query, layout: RouteLayout | None) -> Answer:
    meta = reply["meta_info"]
    sent = len(query.prompt_ids)
    finish = _finish((meta.get("finish_reason") or {}).get("type"))
    if finish == "abort" and not meta.get("output_token_logprobs"):
        return Answer([], [], finish)
    if meta.get("prompt_tokens", sent) != sent:
        if query.images:
            fix = "Give it the checkpoint's own image sizes"
        else:
            fix = "Turn off --allow-auto-truncate"
        raise TimError(f"sglang ran on {meta['prompt_tokens']} of {sent} prompt ids. {fix}")
    steps = meta["output_token_logprobs"]
    version = str(meta.get("weight_version"))
    ids = [step[1] for step in steps]
    answer = Answer(reply.get("output_ids", ids), [step[0] for step in steps], finish)
    if answer.token_ids != ids:
        raise TimError("sglang returned the log-probs of tokens that it did not sample")
    answer.weight_version = int(version) if version.isdecimal() else None
    if query.top:
        answer.top = [
            sorted(((entry[0], entry[1]) for entry in step), reverse=True) for step in meta["output_top_logprobs"]
        ]
    if layout and meta.get("routed_experts"):
        answer.routes = decode_sglang_routes(meta["routed_experts"], layout, sent + len(ids) - 1 - query.routes_from)
    return answer


def _finish(reason: Any) -> Any:
    if reason not in (None, "stop", "length", "abort"):
        raise TimError(f"the engine ended the completion with {reason!r}")
    return reason or "stop"
