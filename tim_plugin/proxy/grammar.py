"""Which tokens may come next in a reply that has to be JSON or a tool call. llguidance does the matching."""

import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
import llguidance.hf
import numpy as np

from tim_plugin.proxy.chat.codec import BREAK
from tim_plugin.proxy.chat.schemas import listed, properties, types_of
from tim_plugin.proxy.chat.template import Template
from tim_plugin.proxy.errors import unsupported

# Where the engine does not say which token it likes best, these bring a value to its end soonest.
_CLOSERS = (b'"', b"}", b"]", b",", b":", b"0")
_KEY = f"key{secrets.token_hex(4)}"
# Stands for the value with that index while the template spells a call.
_HOLE = 73_100_000
_HOLES = re.compile(r"(731\d{5})")


def json_grammar(schema: Mapping[str, Any], before: str, after: str) -> str:
    return f"start: {_text(before)} value {_text(after)}\nvalue: {_json(schema)}"


def call_grammar(template: Template, schemas: Mapping[str, Any], before: str) -> str:
    """Returns one call of one of these tools. Where the arguments are not JSON, it takes only the required ones."""
    style = template.tool_style
    rules = list[str]()
    options = []
    assert style
    for name, schema in schemas.items():
        schema = {"type": "object", **schema}
        if style.has_json:
            spelled = template.trials.spell(style.writer, [(name, {_KEY: 0})])
            parts = re.split(rf'\{{\s*"{_KEY}":\s*0\s*\}}', spelled)
            holes = [_json(schema, lenient=True)]
        else:
            keys = [key for key in properties(schema) if key in listed(schema.get("required"))]
            texts = {key for key in keys if types_of(key, schema) <= {"string", "null"}}
            values = {key: str(hole) if key in texts else hole for hole, key in enumerate(keys, _HOLE)}
            pieces = _HOLES.split(template.trials.spell(style.writer, [(name, values)]))
            parts = pieces[::2]
            order = [keys[int(hole) - _HOLE] for hole in pieces[1::2]]
            holes = [_value(key, schema, key in texts, after) for key, after in zip(order, parts[1:], strict=True)]
        sequence = [_text(parts[0])]
        for hole, part in zip(holes, parts[1:], strict=True):
            sequence += [f"value{len(rules)}", _text(part)]
            rules.append(f"value{len(rules)}: {hole}")
        options.append(" ".join(sequence))
    return "\n".join([f"start: {_text(before)} ({' | '.join(options)})", *rules])


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Mapping[str, Any], lenient: bool = False) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": {"coerce_one_of": True, "lenient": lenient}})


def _value(key: str, schema: Mapping[str, Any], is_text: bool, after: str) -> str:
    own = properties(schema)[key][0]
    own = own if isinstance(own, dict) else {}
    if not is_text:
        return _json(own | {name: schema[name] for name in ("$defs", "definitions") if name in schema}, lenient=True)
    if choices := [choice for choice in listed(own.get("enum")) if isinstance(choice, str)]:
        return " | ".join(map(_text, choices))
    return rf"/[^\\\x{ord(after.lstrip()[0]):02x}]*/"  # up to the sign that closes it


class _Vocabulary:
    """Every token as plain bytes, since llguidance would match no special token to a text."""

    bos_token_id = None
    special_token_ids = ()

    def __init__(self, template: Template) -> None:
        own = llguidance.hf.from_tokenizer(template.codec.tokenizer, slices=[])
        self.tokens = [own.decode_bytes([index]) for index in range(own.vocab_size)]
        for text, index in template.codec.added.items():
            self.tokens[index] = text.encode()
        for index in template.stop_ids & set(range(len(self.tokens))):
            self.tokens[index] = b"\xff<stop>"
        self.eos_token_id = template.ends[0][0]
        self._encode = template.encode
        self._stops = [text for text, index in template.codec.added.items() if index in template.stop_ids]
        self.closers = [self.tokens.index(closer) for closer in _CLOSERS if closer in self.tokens]
        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):  # which tells the wrapper to decode it first
            raise TypeError("expected text")
        for stop in self._stops:  # a schema may hold one as text
            text = text.replace(stop, stop[0] + BREAK + stop[1:])
        return list(self._encode(text))


_vocabulary = functools.lru_cache(4)(_Vocabulary)


class Matcher:
    """Slow to make, the first time above all: call it on a thread."""

    def __init__(self, template: Template, grammar: str, param: str) -> None:
        try:
            self._vocabulary = _vocabulary(template)
        except ValueError as error:
            raise unsupported(param, f"The model's tokenizer cannot be matched to a grammar: {error}") from None
        self._stop_ids = template.stop_ids
        self._param = param
        self._matcher = llguidance.LLMatcher(self._vocabulary.tokenizer, grammar, log_level=0)
        self._check()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def take(self, token: int) -> bool:
        """Goes on with the token, if it is allowed."""
        return self._allows(token) and self._matcher.consume_token(token)

    def choose(self, likeliest: Sequence[int]) -> list[int]:
        """Returns tokens that may come next: all that have to, or else the likeliest one.

        None once a stop token is best.
        """
        if self._matcher.is_stopped():
            self._check()
            if not self.is_complete:
                raise unsupported(self._param, "No reply can fit its schema")
            return []
        if (certain := self._matcher.compute_ff_tokens()) and self._allows(certain[0]):
            return certain
        for liked in likeliest:
            if liked in self._stop_ids and self.is_complete:
                return []
            if self._allows(liked) and self._vocabulary.tokens[liked].strip():
                return [liked]
        if self.is_complete:
            return []
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        self._check()
        allowed = [token for token in self._vocabulary.closers if bits[token]] or np.flatnonzero(bits).tolist()
        allowed.sort(key=lambda token: not self._vocabulary.tokens[token].strip())
        if (token := next(filter(self._allows, allowed), None)) is None:
            raise unsupported(self._param, "The model has no tokens that can produce the text that its schema requires")
        return [token]

    def _allows(self, token: int) -> bool:
        known = token < len(self._vocabulary.tokens) and token not in self._stop_ids
        return known and not self._matcher.is_stopped() and self._matcher.validate_tokens([token]) == 1

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = " ".join(self._matcher.get_error().splitlines()[:1])[:300]
            raise unsupported(self._param, f"Its schema cannot be enforced: {problem}")
