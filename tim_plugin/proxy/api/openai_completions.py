"""OpenAI's completions: a prompt as text or ids, with no chat template."""

from collections.abc import Sequence
from itertools import accumulate

from pydantic import NonNegativeInt, field_validator

from tim_plugin.proxy.api.openai_chat import chunks, completion
from tim_plugin.proxy.api.request import ApiRequest, Choices, Count, Json, Stops, Top, token_log_probs
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.chat_request import ChatRequest
from tim_plugin.proxy.errors import unsupported
from tim_plugin.proxy.session import Session
from tim_plugin.proxy.turns import Turn


class CompletionRequest(ApiRequest):
    prompt: str | list[NonNegativeInt]
    n: Choices = 1
    max_tokens: Count = 16  # as at OpenAI
    stop: Stops = []
    logprobs: Top | None = None
    response_format: Json = {}
    stream_options: Json = {}

    @field_validator("prompt", mode="before")
    @classmethod
    def _read_prompt(cls, prompt: object) -> object:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise unsupported("prompt", "A session is one episode, so send each prompt to its own session")
        return prompt[0]

    def to_chat_request(self, session: Session) -> ChatRequest:
        if self.response_format.get("type", "text") != "text":
            raise unsupported("response_format", "It is served for messages, and not for a plain prompt")
        return ChatRequest(
            raw=self.prompt, n=self.n, max_tokens=self.max_tokens, stop=self.stop, top=self.logprobs or 0
        )

    def answer(self, model: str, turns: Sequence[Turn], template: Template) -> Json:
        choices = [
            {
                "index": index,
                "text": turn.reply.content,
                "logprobs": None
                if self.logprobs is None
                else _log_probs(token_log_probs(turn, template, self.logprobs)),
                "finish_reason": turn.sample.finish,
            }
            for index, turn in enumerate(turns)
        ]
        return completion("cmpl-", "text_completion", model, choices, turns)

    def events(self, whole: Json) -> bytes:
        return chunks(whole, whole["choices"], self.stream_options)


def _log_probs(entries: list[Json]) -> Json:
    tokens = [entry["token"] for entry in entries]
    return {
        "tokens": tokens,
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries],
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }
