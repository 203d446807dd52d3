"""Samples from a running vLLM or SGLang server over HTTP, by token id."""

import json
import urllib.error
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any

from tim_plugin.data.routes import RouteLayout, pad_routes
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.errors import TimError
from tim_plugin.remote.protocol import Protocol, Query, base_url

_TIMEOUT_SECONDS = 600


@dataclass
class Completion:
    """`top` holds the likeliest (log-prob, id) pairs at each sampled token, best first."""

    trajectory: Trajectory
    top: list[list[tuple[float, int]]]


class Server:
    def __init__(self, url: str) -> None:
        self.url = base_url(url)
        self._protocol = Protocol(self.url, self._call("/v1/models"))
        self.model, self.engine = self._protocol.model, self._protocol.engine

    def sample(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, seed: int, layout: RouteLayout | None
    ) -> list[Completion]:
        """One completion for each prompt, with routes if there is a `layout` and the server returns them.

        At temperature 1 with no truncation, where every convention for log-probs agrees.
        """

        def complete(index: int) -> Completion:
            prompt, protocol = list(prompts[index]), self._protocol
            query = Query(prompt, max_new_tokens, seed=seed * len(prompts) + index, top=2)
            answer = protocol.read(self._call(protocol.path, protocol.body(query, layout)), query, layout)
            ids = answer.token_ids
            if len(answer.top) != len(ids) or not all(answer.top):
                raise TimError(f"{self.engine} did not return the top log-probs of all {len(ids)} tokens")
            mask, values = [0] * len(prompt) + [1] * len(ids), [0.0] * len(prompt) + answer.log_probs
            routes = None if answer.routes is None else pad_routes(answer.routes, len(mask))
            return Completion(Trajectory(prompt + ids, mask, values, routes=routes), answer.top)

        # Sent together, so that the server batches them as it does in training.
        with ThreadPoolExecutor(min(len(prompts), 64)) as pool:
            return list(pool.map(complete, range(len(prompts))))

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
