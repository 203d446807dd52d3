"""Samples from a running vLLM or SGLang server over HTTP, by token id."""

import json
import math
import urllib.error
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any

from tim_plugin.align.route_codec import decode_routes, decode_sglang_routes
from tim_plugin.align.routes import RouteLayout, validate_routes
from tim_plugin.errors import TimError
from tim_plugin.trajectory import Trajectory

_TIMEOUT_SECONDS = 600
# Spelled out, since servers fill in a model's generation_config. With these, every convention for log-probs agrees.
_PLAIN_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass
class Completion:
    """`top` holds the likeliest (log-prob, id) pairs at each sampled token, best first."""

    trajectory: Trajectory
    top: list[list[tuple[float, int]]]


class Server:
    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise TimError(f"the server's address is {url!r}; expected one like http://localhost:8000")
        self.url = url.rstrip("/").removesuffix("/v1")
        listing = self._call("/v1/models")
        try:
            self.model, self.engine = listing["data"][0]["id"], listing["data"][0]["owned_by"]
        except (LookupError, TypeError) as error:
            raise TimError(f"{self.url}/v1/models lists no model; expected a vLLM or SGLang server") from error
        if self.engine not in ("vllm", "sglang"):
            raise TimError(f"{self.url} says that it is {self.engine!r}; expected vllm or sglang")

    def sample(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, seed: int, layout: RouteLayout | None
    ) -> list[Completion]:
        """One completion for each prompt, with routes if there is a `layout` and the server returns them."""

        def complete(index: int) -> Completion:
            prompt = list(prompts[index])
            try:
                if self.engine == "vllm":
                    reply = self._vllm(prompt, max_new_tokens, seed * len(prompts) + index, layout)
                else:
                    reply = self._sglang(prompt, max_new_tokens, layout)
            except TimError:
                raise
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise TimError(f"{self.engine}'s reply lacks token ids or log-probs ({error!r}): upgrade it") from error
            ids, log_probs, top, routes = reply
            mask = [0] * len(prompt) + [1] * len(ids)
            if routes is not None and layout:
                routes = validate_routes(routes, layout, mask, f"{self.engine}'s reply to prompt {index}")
            values = [0.0] * len(prompt) + [math.nan if value is None else value for value in log_probs]
            if len(top) != len(ids) or not all(top):
                raise TimError(f"{self.engine} did not return the top log-probs of all {len(ids)} tokens")
            return Completion(Trajectory(prompt + ids, mask, values, routes=routes), top)

        # Sent together, so that the server batches them as it does in training.
        with ThreadPoolExecutor(min(len(prompts), 64)) as pool:
            return list(pool.map(complete, range(len(prompts))))

    def _vllm(self, prompt: list[int], max_new_tokens: int, seed: int, layout: RouteLayout | None) -> tuple[Any, ...]:
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_new_tokens, "seed": seed, "logprobs": 2}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, **_PLAIN_SAMPLING}
        choice = self._call("/v1/completions", body)["choices"][0]
        echo = choice.get("prompt_token_ids") or prompt
        if echo != prompt:
            pairs = enumerate(zip(echo, prompt, strict=False))
            index = next((index for index, (got, sent) in pairs if got != sent), min(len(echo), len(prompt)))
            raise TimError(f"vllm ran on other prompt ids than it was sent, first at index {index}")
        top = [
            sorted(((value, int(key.removeprefix("token_id:"))) for key, value in step.items()), reverse=True)
            for step in choice["logprobs"]["top_logprobs"]
        ]
        routes = decode_routes(choice["routed_experts"]) if layout and choice.get("routed_experts") else None
        return list(choice["token_ids"]), list(choice["logprobs"]["token_logprobs"]), top, routes

    def _sglang(self, prompt: list[int], max_new_tokens: int, layout: RouteLayout | None) -> tuple[Any, ...]:
        body: dict[str, Any] = {
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": max_new_tokens, **_PLAIN_SAMPLING},
        }
        body |= {"return_logprob": True, "top_logprobs_num": 2, "return_routed_experts": layout is not None}
        meta = self._call("/generate", body)["meta_info"]
        steps = meta["output_token_logprobs"]
        top = [sorted(((entry[0], entry[1]) for entry in step), reverse=True) for step in meta["output_top_logprobs"]]
        routes = None
        if layout and meta.get("routed_experts"):
            routes = decode_sglang_routes(meta["routed_experts"], layout, len(prompt) + len(steps) - 1)
        return [step[1] for step in steps], [step[0] for step in steps], top, routes

    def _call(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            detail = error.read(500).decode(errors="replace")
            raise TimError(f"{self.url}{path} answered {error.code}: {detail}") from error
        except (OSError, ValueError, HTTPException) as error:
            raise TimError(f"no JSON from {self.url}{path}: {error}. Is the server up at that address?") from error
